"""Runs a state machine with fixed seeds, or with PMT_EXAMPLES=n for that many new ones."""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test


def run_machine(factory, examples, steps):
    asked = int(os.environ.get("PMT_EXAMPLES", 0))
    options = settings(
        max_examples=asked or examples,
        stateful_step_count=steps,
        derandomize=not asked,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking a failure would take minutes
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
    )
    run_state_machine_as_test(factory, settings=options)

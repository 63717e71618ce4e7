"""The programs in examples/, run as their docstrings say, learn and serve what they should."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pmt

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def number_after(words, output):
    return float(re.search(rf"{words} (\d[\d.]*)", output)[1])


def test_every_example_has_a_test():
    assert all(f'run("{path.name}"' in Path(__file__).read_text() for path in EXAMPLES.glob("*.py"))


def test_the_click_model_learns_and_resumes(tmp_path):
    first = run("ctr_on_shards.py", tmp_path, "--steps", "100")
    assert "resumed" not in first
    assert number_after("log loss:", first) < 0.5

    # One step from scratch would learn next to nothing.
    second = run("ctr_on_shards.py", tmp_path, "--steps", "101")
    assert "resumed after step 100" in second
    loss = number_after("log loss:", second)
    assert loss == pytest.approx(number_after("log loss:", first), abs=0.01)
    users = re.search(r"user.weight on each shard: \[(\d+), (\d+)\]", second).groups()
    assert sum(map(int, users)) == 1000 and "0" not in users
    assert pmt.checkpoint.describe(tmp_path).extra == {"step": 101}


def test_the_sequence_model_finds_the_next_item():
    output = run("sequence_model.py")
    assert number_after("recall at 10:", output) > 0.9
    assert number_after("rows in memory:", output) == 501  # the catalogue and the padding


def test_the_server_follows_daily_retraining(tmp_path):
    output = run("daily_retraining.py", tmp_path)
    assert "trained day 5: 1200 rows, 200 evicted" in output
    assert number_after("answered", output) > 1
    assert "updated to day 5" in output
    assert number_after("accuracy:", output) < 0.6
    assert number_after("at first,", output) > 0.99

    exports = tmp_path / "exports"
    assert sorted(path.name for path in exports.iterdir()) == ["2", "3", "4", "5"]
    assert pmt.serving.describe(exports / "5").details["base"] == str(exports / "4")
    oldest_and_newest = pmt.hash_ids(torch.tensor([0, 1999]), 2**40)
    held = pmt.load_exported(exports / "5").holds("0.weight", oldest_and_newest)
    assert held.tolist() == [False, True]

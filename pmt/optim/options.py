"""The options of torch's optimizers that pmt's lack. Ignoring one would change the result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pmt.errors import Error

# Each of these is off when it is 0 or False. `foreach` and `fused` only choose a kernel.
_COMMON = frozenset({"maximize", "differentiable"})
OF_SGD = _COMMON | {"momentum", "dampening", "nesterov"}
OF_ADAGRAD = _COMMON | {"lr_decay", "initial_accumulator_value"}
OF_ADAM = _COMMON | {"amsgrad", "capturable"}


def refuse_any(group: Mapping[str, Any], unsupported: frozenset[str], optimizer: str) -> None:
    for name in sorted(unsupported.intersection(group)):
        if group[name]:
            cycled = name == "momentum" and "max_momentum" in group  # by OneCycleLR or CyclicLR
            advice = "pass cycle_momentum=False to the scheduler" if cycled else "remove it"
            raise Error(
                f"a parameter group has {name}={group[name]!r}, which pmt's {optimizer} does not "
                f"implement; {advice}, or use torch's optimizer, which takes managed tables too"
            )


def refuse_l2_decay(group: Mapping[str, Any]) -> None:
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise Error(
            f"a parameter group has weight_decay={group['weight_decay']!r} as Adam's L2 penalty, "
            "but LazyAdam decays as AdamW does; set decoupled_weight_decay=True in the group "
            "to accept that, or use torch.optim.Adam"
        )


def from_saved(group: Mapping[str, Any], admit_after: int, has_state: bool) -> dict[str, Any]:
    """A saved group, which may be from one of torch's optimizers, with every option pmt's need."""
    own = {"weight_decay": 0, "admit_after": admit_after, **group}  # SparseAdam has no decay
    if "amsgrad" in own:  # before torch 2.6, a state did not tell Adam's decay from AdamW's
        own.setdefault("decoupled_weight_decay", False)
    if has_state and "admit_after" not in group:  # torch's sums have started from that value
        own.pop("initial_accumulator_value", None)
    return own

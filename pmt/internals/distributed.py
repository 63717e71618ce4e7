"""DistributedDataParallel and process groups."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel.distributed import _find_tensors

from pmt.internals.tracing import inlined_or_eager

# The DistributedDataParallel whose forward pass is running, if any.
active_ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module


# The tensors in a model's output, also inside dataclasses, as DistributedDataParallel finds them.
find_tensors = _find_tensors


class TwoPartDDP(nn.parallel.DistributedDataParallel):
    """Its `forward` only runs the model. `prepare_backward` does the rest of torch's."""

    @inlined_or_eager
    def _post_forward(self, output: Any) -> Any:
        return output

    def prepare_backward(self, output: Any) -> Any:
        return super()._post_forward(output)


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> list[str]:
    """Stop DistributedDataParallel from averaging some tensors, and give all that it leaves out."""
    hidden = [*names, *getattr(module, "_ddp_params_and_buffers_to_ignore", [])]
    module._ddp_params_and_buffers_to_ignore = hidden  # type: ignore[assignment]
    return hidden


def will_rebuild_buckets(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the next forward pass may run a collective, before which the ranks need a barrier."""
    return not ddp._has_rebuilt_buckets


def default_store() -> Any:
    """The key-value store through which the ranks found one another."""
    return torch.distributed.distributed_c10d._get_default_store()


def process_groups() -> dict[str, tuple[int, int]]:
    """The size of each of this rank's groups, and how many operations it has begun there."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_names
    found = {}
    for group, name in list(groups.items()):
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            found[name] = group.size(), group._get_sequence_number_for_group()
    return found


def unfinished_groups() -> set[str]:
    """The groups that have an unfinished collective, according to torch's flight recorders."""
    names = set()
    for recorder in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(torch._C._distributed_c10d, recorder, None):
            entries = json.loads(dump(True, True)).get("entries", ())
            names |= {entry["process_group"][0] for entry in entries if not entry["retired"]}
    return names

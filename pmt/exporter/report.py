"""What `export` and `check_export` tell their caller."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from pmt.exporter import arguments
from pmt.serving import signature

_SHOWN_INPUTS = 8
_SHOWN_VALUES = 12


class Request(NamedTuple):
    """The arguments of one call of a model."""

    label: str  # where it came from
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def cloned(self) -> Request:
        return Request(self.label, arguments.cloned(self.args), arguments.cloned(self.kwargs))

    def __str__(self) -> str:
        found = signature.leaves({"args": self.args, "kwargs": self.kwargs})
        lines = [f"{signature.name_of(path)} = {show(leaf)}" for path, leaf in found.items()]
        if len(lines) > _SHOWN_INPUTS:
            lines[_SHOWN_INPUTS:] = [f"and {len(lines) - _SHOWN_INPUTS} more"]
        return "\n".join([self.label, textwrap.indent("\n".join(lines), "  ")])


class Difference(NamedTuple):
    """How far one output of an export is from the model's, over all its values in all requests."""

    max: float
    mean: float


@dataclass(frozen=True)
class Report:
    """An export's size, and how its results compare with the live model's. It prints as a table.

    Example:
        >>> report = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "export")
        >>> report.max_difference, report.outputs["output"].mean
        (0.0, 0.0)
    """

    bytes: int  # of the folder, without its bases
    max_error: float  # the most that quantising moved any value of a row
    requests: int = 0  # that were compared
    refused: int = 0  # derived requests that the model or the export does not take
    random: int = 0  # requests that could not be compared, since the model draws random numbers
    outputs: dict[str, Difference] = field(default_factory=dict)  # by path in the result
    # The request with the largest difference.
    worst: Request | None = field(default=None, compare=False, repr=False)

    @property
    def max_difference(self) -> float | None:
        """The largest difference in any output, or None if nothing was compared."""
        return max((each.max for each in self.outputs.values()), default=None)

    def __str__(self) -> str:
        lines = [f"{self.bytes:,} bytes"]
        if self.max_error:
            lines[0] += f"; quantising moved a row's values by up to {self.max_error:.3g}"
        lines.append(
            f"compared with the live model on {self.requests:,} request{'s' * (self.requests != 1)}"
            if self.requests
            else "not compared with the live model"
        )
        if self.refused:
            lines[-1] += f"; the model or the export refused {self.refused} more"
        if self.random:
            lines[-1] += f"; {self.random} not compared, since the model draws random numbers"
        if self.outputs:
            width = max(map(len, self.outputs))
            lines.append(f"{'':{width}}  largest difference  mean difference")
            for name, (largest, mean) in self.outputs.items():
                lines.append(f"{name:{width}}  {largest:18.3g}  {mean:15.3g}")
        if self.worst:
            lines.append(f"worst: {self.worst}")
        return "\n".join(lines)


def show(value: Any) -> str:
    """A value on one line. Of a tensor, only the first numbers."""
    if not isinstance(value, Tensor):
        return repr(value)
    numbers = value.detach().flatten()[:_SHOWN_VALUES].tolist()
    text = ", ".join(f"{each:.7g}" if isinstance(each, float) else str(each) for each in numbers)
    more = ", ..." * (value.numel() > _SHOWN_VALUES)
    return f"[{text}{more}] of shape {list(value.shape)}"

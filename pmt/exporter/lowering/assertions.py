"""Assertions by which a target's program refuses the requests that it was not traced for."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.exporter.lowering.bags import zero_if
from pmt.exporter.targets import Target
from pmt.internals import assert_metadata, assert_size, assert_value, traced_size_assertion
from pmt.serving.conditions import Term, evaluate, failure_message


class Assertions:
    """Records them in a trace.

    Compilers and converters drop assertions on sizes, so for those they are computed on tensors.
    """

    def __init__(
        self, entries: Sequence[Mapping[str, Any]], inputs: Sequence[Tensor], target: Target
    ) -> None:
        self._entries, self._inputs, self._target = entries, inputs, target
        self._shapes = [tuple(each.shape) for each in inputs]
        self._good: list[Tensor] = []  # for a portable target, whose outputs depend on them
        self._on_data: list[tuple[torch.SymBool, str]] = []

    def checked_inputs(self, conditions: Sequence[Term]) -> list[Tensor]:
        """Assert the first trace's conditions, and give inputs that are known to meet them.

        An input whose size follows from another size is narrowed to it. If the trace were told that
        the two are equal, it would read only one, and the assertion would compare that with itself.
        """
        inputs = list(self._inputs)
        for number, tensor in enumerate(inputs):
            if self._target.eager:
                assert_metadata(tensor, dtype=tensor.dtype)
            elif not self._target.portable:  # those runtimes check their inputs by themselves
                inputs[number] = _read_by_torch(tensor)
        ours = [each for each in conditions if not (self._target.eager and _torch_checks(each))]
        self.add(ours)
        if self._good:  # at once, since a kernel may abort the process for a size that it lacks
            self._good = [zero_if(torch.cat(self._good)) == 0]
        for condition in conditions:
            if condition[0] == "is" and condition in ours:
                (_, number, dim), length = condition[1], evaluate(condition[2], self._shapes)
                inputs[number] = inputs[number].narrow(dim, 0, length).contiguous()
            else:
                assert_size(evaluate(condition, self._shapes))
        return inputs

    def add(self, conditions: Sequence[Term]) -> None:
        for condition in conditions:
            message = failure_message(condition, self._entries)
            if self._target.eager:
                traced_size_assertion(evaluate(condition, self._shapes), message)
            elif self._target.portable:
                self._good.append(evaluate(condition, self._shapes, _as_tensor))
            else:
                assert_value(evaluate(condition, self._shapes, _as_tensor), message)

    def add_traced(self, condition: Any, message: str) -> None:
        """Repeat an assertion of the first trace, so that this trace can rely on it too."""
        from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

        if condition is True:
            return
        if self._target.portable and free_unbacked_symbols(condition):
            self._on_data.append((condition, message))
            self._good.append(torch.scalar_tensor(condition, dtype=torch.bool).view(1))
        assert_size(condition, lambda: message)

    def guarded(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, which cannot be computed unless all assertions hold."""
        for condition, message in self._on_data:
            if not condition.node.expr.free_symbols:
                raise Error(
                    "the model needs a size that depends on the data to equal another, which this "
                    f"target cannot check; use a mask there, or target='torch' ({message})"
                )
        if not self._good:
            return list(outputs)
        zero = zero_if(torch.cat(self._good))
        return [_after(zero, each) for each in outputs]


def _read_by_torch(tensor: Tensor) -> Tensor:
    """A copy of an input, for compiled code, which would trust its dtype, strides and shape.

    That code leaves `masked_scatter` to torch, which sees the real tensor. The first call has no
    elements, and fails for a shape that does not broadcast. The second fails for too few values.
    """
    no = torch.zeros((), dtype=torch.bool)
    nothing = tensor.masked_scatter(no.new_zeros(0, *tensor.shape), tensor.new_zeros(0))
    # This always holds, and keeps the compiler from dropping that call.
    assert_value(nothing.new_ones(1).masked_scatter(no, nothing), "an input has another shape")
    return tensor.new_zeros(tensor.shape).masked_scatter(~no, tensor)


def _after(zero: Tensor, output: Tensor) -> Tensor:
    """The same values, computed from `zero`."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    # ExecuTorch cannot order strides that depend on the data, as a new first one would.
    dim = output.dim() if free_unbacked_symbols(output.shape) else 0
    return output.unsqueeze(dim).index_select(dim, zero).squeeze(dim)


def _torch_checks(condition: Term) -> bool:
    """Torch's own runtime compares sizes that are equal, or that differ by a constant."""
    match condition:
        case ["is", _, ["size", *_] | ["+", int(), ["size", *_]]]:
            return True
    return False


def _as_tensor(number: Any) -> Tensor:
    return torch.full((1,), number, dtype=torch.float64 if type(number) is float else torch.int64)

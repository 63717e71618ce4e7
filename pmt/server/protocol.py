"""The Open Inference Protocol's messages, with tensors as JSON or by its binary extension.

A request that is at fault raises `ValueError`.
"""

import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

JSON_LENGTH = "inference-header-content-length"  # the header that says where binary data starts

_DTYPES = {
    "BOOL": torch.bool,
    **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_RANK = 32
_SPARE_ITEMS = 1 << 12  # of JSON, for names and shapes

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _InputParameters(msgspec.Struct):
    binary_data_size: _Size | None = None


class _RequestInput(msgspec.Struct):
    name: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=_MAX_RANK)]
    datatype: str
    parameters: _InputParameters | None = None
    data: list[Any] | None = None


class _OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str = ""


class _RequestOutput(msgspec.Struct):
    name: str
    parameters: _OutputParameters | None = None


class _RequestParameters(msgspec.Struct):
    binary_data_output: bool = False


class InferenceRequest(msgspec.Struct):
    inputs: list[_RequestInput]
    id: str | None = None
    parameters: _RequestParameters | None = None
    outputs: list[_RequestOutput] | None = None


class RowsRequest(msgspec.Struct):
    """pmt's own addition, for a model of `pmt train`."""

    rows: list[dict[str, Any]]
    id: str | None = None


def parse(text: bytes, kind: type[T], max_values: int) -> T:
    # Every item follows one of these marks, so their number bounds what parsing allocates.
    most = 2 * max_values + _SPARE_ITEMS
    if len(text) > most and sum(map(text.count, (b",", b"[", b"{"))) > most:
        raise ValueError(f"the request has more than the limit of {max_values:,} values")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"the request cannot be read: {error}") from None


def split(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    """A body's JSON, and the binary data after it."""
    if json_length is None:
        return body, memoryview(b"")
    if not json_length.isdecimal() or (length := int(json_length)) > len(body):
        raise ValueError(f"the header {JSON_LENGTH} must be from 0 to the body's {len(body)} bytes")
    return body[:length], memoryview(body)[length:]


def describe(name: str, dtype: torch.dtype, shape: Iterable[int | None]) -> dict[str, Any]:
    if dtype not in _DATATYPES:
        raise ValueError(f"'{name}' is {dtype}, for which the protocol has no datatype")
    sizes = [-1 if size is None else size for size in shape]
    return {"name": name, "datatype": _DATATYPES[dtype], "shape": sizes}


def read_inputs(
    request: InferenceRequest, binary: memoryview, names: Sequence[str], max_values: int
) -> dict[str, Tensor]:
    given = [each.name for each in request.inputs]
    if sorted(given) != sorted(names):
        raise ValueError(f"the model's inputs are {list(names)}, not {given!s:.500}")
    # A size of 0 counts as 1, or an empty input could ask for any number of results.
    values = sum(math.prod(size or 1 for size in each.shape) for each in request.inputs)
    if values > max_values:
        raise ValueError(f"the inputs' shapes have more than the limit of {max_values:,} values")
    tensors = {}
    for each in request.inputs:
        size = each.parameters.binary_data_size if each.parameters else None
        try:
            if each.datatype not in _DTYPES:
                raise ValueError(f"the datatype must be one of {', '.join(_DTYPES)}")
            if size is not None and each.data is None:
                tensors[each.name], binary = _from_bytes(each, binary, size), binary[size:]
            elif size is None and each.data is not None:
                tensors[each.name] = _from_json(each, each.data)
            else:
                raise ValueError("it needs either 'data' or the parameter 'binary_data_size'")
        except (ValueError, OverflowError, msgspec.ValidationError) as error:
            raise ValueError(f"input '{each.name}': {error}") from None
    if binary:
        raise ValueError(f"the body has {len(binary):,} bytes that belong to no input")
    return tensors


def _from_bytes(given: _RequestInput, binary: memoryview, size: int) -> Tensor:
    dtype = _DTYPES[given.datatype]
    if size != (needed := math.prod(given.shape) * dtype.itemsize):
        raise ValueError(f"shape {given.shape} takes {needed:,} bytes, not {size:,}")
    if size > len(binary):
        raise ValueError(f"it takes {size:,} bytes, but the body has only {len(binary):,} left")
    if not size:
        return torch.empty(given.shape, dtype=dtype)
    data = np.frombuffer(binary, np.uint8, size)
    copy = data != 0 if dtype is torch.bool else data.copy()  # which is aligned, unlike the body
    return torch.from_numpy(copy).view(dtype).view(given.shape)


def _from_json(given: _RequestInput, data: list[Any]) -> Tensor:
    dtype, shape = _DTYPES[given.datatype], given.shape
    if data and isinstance(data[0], list):
        data = [data]
        for size in shape:
            if any(not isinstance(part, list) or len(part) != size for part in data):
                raise ValueError(f"the nested data does not have the shape {shape}")
            data = list(itertools.chain.from_iterable(data))
    if len(data) != (count := math.prod(shape)):
        raise ValueError(f"shape {shape} has {count:,} values, but the data has {len(data):,}")
    if not dtype.is_floating_point:
        whole = msgspec.convert(data, list[bool] if dtype is torch.bool else list[int])
        return torch.from_numpy(np.array(whole, given.datatype.lower())).view(shape)
    numbers = np.array(msgspec.convert(data, list[float]), np.float64)
    tensor = torch.from_numpy(numbers).to(dtype).view(shape)
    if tensor.isinf().any():
        raise ValueError(f"a number is too large for {given.datatype}")
    return tensor


def _wanted_outputs(request: InferenceRequest, names: Sequence[str]) -> dict[str, bool]:
    """The outputs that a request asks for, and for each whether as binary data."""
    default = bool(request.parameters and request.parameters.binary_data_output)
    wanted = {}
    for each in request.outputs or map(_RequestOutput, names):
        options = each.parameters or _OutputParameters()
        if each.name not in names:
            raise ValueError(f"the model's outputs are {list(names)}, not {each.name!r:.200}")
        if options.classification or options.shared_memory_region:
            raise ValueError("this server has neither classification nor shared memory")
        wanted[each.name] = default if options.binary_data is None else options.binary_data
    return wanted


def write_outputs(
    request: InferenceRequest, tensors: Mapping[str, Tensor], max_values: int
) -> tuple[list[dict[str, Any]], list[memoryview]]:
    """A reply's `outputs`, and the binary data that follows its JSON."""
    wanted = _wanted_outputs(request, list(tensors))
    if sum(tensors[name].numel() for name, binary in wanted.items() if not binary) > max_values:
        raise ValueError(
            f"the reply has more than the limit of {max_values:,} values in JSON; "
            "ask for binary data, or send less"
        )
    outputs, parts = [], []
    for name, binary in wanted.items():
        tensor = tensors[name]
        outputs.append(entry := describe(name, tensor.dtype, tensor.shape))
        if binary:
            # A tensor of one value counts as contiguous whatever its stride.
            flat = tensor.contiguous().as_strided([tensor.numel()], [1])
            parts.append(flat.view(torch.uint8).numpy().data)
            entry["parameters"] = {"binary_data_size": tensor.nbytes}
        else:
            entry["data"] = tensor.flatten().tolist()
    return outputs, parts


def to_json(message: Mapping[str, Any]) -> bytes:
    """Python's own encoder keeps an infinite score, which others would turn into null."""
    return json.dumps(message, separators=(",", ":")).encode()

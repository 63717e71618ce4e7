"""Making a tensor subclass, and reaching a tensor's memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

# The one way to make a tensor that has a shape and no memory.
make_wrapper = Tensor._make_wrapper_subclass

# Gives such a tensor the storage of another, and leaves its shape and its version as they are.
share_storage = torch._functionalize_unsafe_set

# Makes DLPack and extensions raise for a tensor that has no memory, where they would crash.
forbid_data_ptr = torch._C._set_throw_on_mutable_data_ptr


def as_plain(tensor: Tensor) -> Tensor:
    """A plain tensor with the same storage and the same version counter, outside autograd."""
    with torch._C._DisableTorchDispatch():
        return Tensor._make_subclass(Tensor, tensor)


# Within this context, reading `.grad`, `.shape` and the like skips a detour through Python.
without_overrides = torch._C.DisableTorchFunctionSubclass

# Likewise, but it also hides the call from modes.
without_overrides_or_modes = torch._C.DisableTorchFunction

# A subclass with this as its `__torch_function__` sees only the dispatcher's ops.
no_torch_function: Any = torch._C._disabled_torch_function_impl

# The number of modes that see the dispatcher's ops.
dispatch_mode_is_active = torch._C._len_torch_dispatch_stack


@contextlib.contextmanager
def without_any_hooks() -> Iterator[None]:
    """Run ops as they are, unseen by subclasses, modes, autograd and `torch.func`."""
    c: Any = torch._C
    with (
        c.DisableTorchFunction(),
        c._DisableTorchDispatch(),
        c._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


# What `torch.utils.swap_tensors` does, but whatever C++ code holds a content keeps that content.
swap_contents = torch._C._swap_tensor_impl


def is_only_in_python(tensor: Tensor) -> bool:
    """Whether no C++ code, such as a running op or a view, holds a tensor."""
    return bool(tensor._use_count() == 1)  # type: ignore[attr-defined]


shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def version_counter_of(tensor: Tensor) -> Tensor:
    """`as_plain`, which also shares the version counter when it is called below autograd."""
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False):
        return as_plain(tensor)


# `has_torch_function` cannot tell a mode, such as export's, from a subclass.
function_mode_is_active = torch._C._is_torch_function_mode_enabled

# `nn.Parameter(subclass)` marks the instance with this attribute, and keeps its class.
PARAMETER_MARK = "_is_param"

# Assigning to `.data` calls this op, and no hook of the subclass.
may_share_data = torch.ops.aten._has_compatible_shallow_copy_type.default

# Reshapes a result without making it a view, as torch's own lookups do.
reshaped = torch.ops.aten._unsafe_view.default

# Torch's optimizers and GradScaler read a sparse gradient through these.
raw_indices, raw_values, count_entries = Tensor._indices, Tensor._values, Tensor._nnz


@functools.cache
def _without_own_check(function: FunctionType) -> Callable[..., Any]:
    checks = [name for name in function.__code__.co_names if name.startswith("has_torch_function")]
    if not checks or any(name not in function.__globals__ for name in checks):

        def unseen(*args: Any, **kwargs: Any) -> Any:
            with without_overrides():
                return function(*args, **kwargs)

        return unseen
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _redispatch(function: FunctionType, types: Any, args: Any, kwargs: Any) -> Any:
    return _without_own_check(function)(*args, **(kwargs or {}))


# Runs the body of one of torch's Python functions, so that the subclass sees the calls that it
# makes. Older versions lack it, and get a copy of the function that finds no subclass to defer to.
redispatch = getattr(torch.overrides, "redispatch_function", _redispatch)


def format_values(values: Tensor, indent: int, edge: int, elided: bool) -> str:
    """The numbers in a tensor's repr, without the text around them."""
    with torch._tensor_str.printoptions(threshold=0 if elided else None, edgeitems=edge):
        return str(torch._tensor_str._tensor_str(values, indent))


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was made from."""
    return tensor if tensor._base is None else tensor._base


# Shares memory until either side writes, which saves copying an output's gradient.
copy_on_write = torch._lazy_clone


def _read_address(tensor: Tensor) -> int:
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.itemsize


# `data_ptr` counts as a write, and so ends that sharing. Older versions have no `const_data_ptr`.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _read_address)


# Autograd may stand in for a gradient of zeros with a tensor whose address is null.
has_no_memory: Callable[[Tensor], bool] = Tensor._is_zerotensor

"""Compiling, tracing and exporting."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function, *, recursive: bool = True) -> Function:
    """Make `torch.compile` break its graph at a function. Traced, a lookup loses its gradient.

    `torch.compiler.disable` would spend a second importing the compiler, and wrap every call.
    """
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return inlined_or_eager(function, recursive=recursive)


def inlined_or_eager(function: Function, *, recursive: bool = True) -> Function:
    """Let `torch.compile` trace a function as part of its caller, but never start a graph in it."""
    actions: Any = eval_frame._FrameAction
    strategy: Any = eval_frame._FrameExecStrategy
    callees = actions.SKIP if recursive else actions.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, strategy(actions.SKIP, callees))
    return function


@eager
def call_outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    """Break the graph, and make the call in eager mode."""
    return function(*args)


# True while a compiled function runs, also between its graphs.
compiler_is_on = eval_frame.get_eval_frame_callback


def before_compiling(callback: Callable[..., None]) -> None:
    """Call a function before the compiler looks at any frame. A reset of the compiler ends that."""
    module = sys.modules.get("torch._dynamo.callback")
    handler = getattr(module, "callback_handler", None)
    if handler is not None and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function).update(_dynamo_marked_constant=True)
    return function


def graph_input(getter: Callable[[Any], Any]) -> Any:
    """A property that `torch.compile` reads before each run of a graph, as it would an attribute.

    It traces into a getter that is written in Python, but calls one that is written in C. A dict's
    `__getitem__` is such a function, and passes its argument on to `__missing__`.
    """
    calls = type("Getter", (dict,), {"__missing__": staticmethod(eager(getter))})
    return property(calls().__getitem__)


def eager_method(method: Callable[..., Any]) -> Any:
    """One of Tensor's methods, for a subclass, in a form that breaks the graph."""

    @eager
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(tensor, *args, **kwargs)

    call.__doc__ = method.__doc__
    return call


class _TracedProperty(property):
    """Torch 2.11's compiler follows only a `__set__` that is written in Python."""

    def __set__(self, tensor: Tensor, value: Any) -> None:
        call_outside_graph(property.__set__, self, tensor, value)


def set_eagerly(attribute: Any) -> Any:
    """One of Tensor's attributes, for a subclass, with a setter that breaks the graph.

    The compiler would put off the assignment until the graph, and the lookups in it, have run.
    """
    return _TracedProperty(attribute.__get__, eager_method(attribute.__set__))


@run_while_tracing
def allow_tied_objects() -> None:
    """Let the running trace meet more modules that hold the tensor subclasses that it has seen.

    Before 2.14, it would crash at marking such a parameter's graph node as static, as a subclass
    that it takes for an ordinary object has no node. This gives that mark somewhere to go.
    """
    if torch.__version__ >= "2.14":
        return
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import UserDefinedObjectVariable

    for seen in InstructionTranslator.current_tx().output.side_effects.id_to_variable.values():
        if type(seen) is UserDefinedObjectVariable and isinstance(seen.value, Tensor):
            vars(seen)["proxy"] = SimpleNamespace(node=SimpleNamespace(meta={"tensor_dict": {}}))


def is_freezing() -> bool:
    """Whether the running trace turns parameters into constants, as Inductor can for inference."""
    from torch._dynamo.utils import is_parameter_freezing

    return is_parameter_freezing()


_PROXY_MODE, _PRE_DISPATCH = torch._C._TorchDispatchModeKey.PROXY, torch.DispatchKey.PreDispatch


def is_traced() -> bool:
    """Whether `jit.trace`, `torch.export`, `make_fx` or `torch.func` is recording ops."""
    c = torch._C
    return (
        (c._len_torch_dispatch_stack() > 0 and c._get_dispatch_mode(_PROXY_MODE) is not None)
        or c._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or c._is_tracing()
        or c._are_functorch_transforms_active()
    )


# The attribute under which `torch.compile` keeps a module, and which so shows in its keys.
COMPILED_MODULE = "_orig_mod"

# How a traced program asserts something of its sizes, and of its values.
assert_size, assert_value = torch._check, torch._assert_async


# What `assert_size` becomes in a graph.
traced_size_assertion = torch.ops.aten._assert_scalar.default


def version_of(tensor: Tensor) -> int:
    """It counts the writes to a tensor and its views, also while they are traced."""
    return tensor._version


# Asserts a tensor's dtype in a graph.
assert_metadata = torch.ops.aten._assert_tensor_metadata.default


def is_fake(value: Any) -> bool:
    """Whether it is a tensor of a trace, which has a shape and no values."""
    return isinstance(value, torch._subclasses.FakeTensor)


def keeping_signature(program: Any) -> contextlib.AbstractContextManager[Any]:
    """Let an exported program's signature follow the replacement of its nodes."""
    hook = program.graph_signature.get_replace_hook()
    return program.graph_module._set_replace_hook(hook)


def aoti() -> Any:
    """AOTInductor's documented entry points have no public module."""
    from torch import _inductor

    return _inductor

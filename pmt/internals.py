"""Every private interface of torch that pmt uses, each with its reason.

All of them exist in torch 2.11 to 2.14, unless a comment says otherwise. To support another
version, start here.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.nn.parallel.distributed import _find_tensors
from torch.utils import _pytree as pytree

# Torch's dispatcher hands out these types and containers, and exports none of them.
__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree"]

Function = TypeVar("Function", bound=Callable[..., Any])


# Tensor subclasses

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

# `has_torch_function` cannot tell a mode, such as export's, from a subclass.
function_mode_is_active = torch._C._is_torch_function_mode_enabled

# `nn.Parameter(subclass)` marks the instance with this attribute, and keeps its class.
PARAMETER_MARK = "_is_param"

# Assigning to `.data` asks the dispatcher this question, and calls no hook of the subclass.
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


# Memory

# Shares memory until either side writes, which saves copying an output's gradient.
copy_on_write = torch._lazy_clone


def _read_address(tensor: Tensor) -> int:
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.itemsize


# `data_ptr` counts as a write, and so ends that sharing. Older versions have no `const_data_ptr`.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _read_address)


def has_no_memory(tensor: Tensor) -> bool:
    """Autograd may stand in for a gradient of zeros with a tensor whose address is null."""
    return tensor._is_zerotensor()


# Ops


def schema(op: OpOverload) -> torch.FunctionSchema:
    """An op's arguments and which of them it writes, by which one handler serves many ops."""
    return op._schema


@functools.cache
def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def names_of(op: OpOverload) -> tuple[str, str]:
    """The names under which another process finds an op, which does not pickle."""
    return op.overloadpacket.__name__, op._overloadname


def is_composite(op: OpOverload) -> bool:
    """Whether `op.decompose` works."""
    return op._can_decompose()


def run_fallback(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that torch has for devices without one of their own."""
    return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


# Autograd

# The number of the backward pass that is running, or -1.
backward_pass = torch._C._current_graph_task_id

# Whether that pass was given `retain_graph=True`, so that a node must keep what it saved.
graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph


def applier(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply`, without a pass over the arguments that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def after_backward(callback: Callable[[], Any]) -> None:
    """Run a function when the backward pass ends, as torch's DistributedDataParallel does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def reattach_hooks(tensor: Tensor) -> None:
    """After `swap_tensors` the Python object has its hooks, but its new content knows of none."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


# Compiling and tracing


def eager(function: Function, *, recursive: bool = True) -> Function:
    """Make `torch.compile` break its graph at a function. Traced, a lookup loses its gradient.

    `torch.compiler.disable` would spend a second importing the compiler, and wrap every call.
    """
    actions: Any = eval_frame._FrameAction
    strategy: Any = eval_frame._FrameExecStrategy
    callees = actions.SKIP if recursive else actions.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, strategy(actions.SKIP, callees))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def is_traced() -> bool:
    """Whether `jit.trace`, `torch.export`, `make_fx` or `torch.func` is recording ops."""
    return (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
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


class SizeFacts:
    """What a trace has come to assume about sizes, as sympy expressions."""

    def __init__(self, fakes: Sequence[Tensor]) -> None:
        mode: Any = torch._guards.detect_fake_mode(fakes)
        self._env, self._renamed = mode.shape_env, dict[Any, Any]()

    def allow_zero(self, symbol: Any) -> Any:
        """Replace a size's symbol by one that may be 0, and give that.

        Torch declares its symbols positive, so sympy decides `size == 0` and `max(size, 1)` before
        the trace hears of the question.
        """
        env = self._env
        new = type(symbol)(f"{symbol.name}0000", integer=True, nonnegative=True)
        for name in ("backed_var_to_val", "var_to_range", "var_to_range_sloc", "var_to_sources"):
            if symbol in (known := getattr(env, name)):
                known[new] = known[symbol]
        env._set_replacement(symbol, new, "may be zero")
        self._renamed[symbol] = new
        return new

    def finish(self) -> None:
        """Torch gives the bounds in `dynamic_shapes` to its own symbols, after the trace."""
        for symbol, new in self._renamed.items():
            self._env.var_to_range[new] &= self._env.var_to_range[symbol]

    def assumed(self) -> list[Any]:
        """All but what has become a symbol's bounds or its replacement."""
        deferred = [each for group in self._env.deferred_runtime_asserts.values() for each in group]
        return [each.expr for each in (*self._env.guards, *deferred)]

    def replaced(self, expression: Any) -> Any:
        return self._env.replace(expression)

    def bounds(self, expression: Any) -> Any:
        """Its `lower` and `upper` bound, by the bounds of its symbols alone."""
        return self._env.bound_sympy(expression)

    def in_example(self, symbol: Any) -> int | None:
        """None if the symbol depends on the data."""
        value = self._env.backed_var_to_val.get(symbol)
        return None if value is None else int(value)

    @contextlib.contextmanager
    def forgetting(self, is_needless: Callable[[Any], bool]) -> Iterator[None]:
        """Undo some of the assumptions made within, so that asking again assumes them anew."""
        env = self._env
        counts = {key: len(group) for key, group in env.deferred_runtime_asserts.items()}
        before, axioms = env.num_deferred_runtime_asserts, dict(env.axioms)
        yield
        if env.num_deferred_runtime_asserts == before:
            return
        kept = []
        for key, group in env.deferred_runtime_asserts.items():
            first = counts.get(key, 0)
            group[first:] = [each for each in group[first:] if not is_needless(each.expr)]
            kept += group[first:]
        if len(kept) == env.num_deferred_runtime_asserts - before:
            return
        for each in kept:
            axioms.update(env.get_implications(env.simplify(each.expr)))
        env.axioms, env._resimplify_floor_div_axioms = axioms, True
        env.num_deferred_runtime_asserts += 1  # which voids most of the cached answers
        env._update_version_counter()
        env._inner_evaluate_expr.cache_clear()
        env.guard_or_defer_runtime_assert.cache_clear()


def sizes_may_be_zero_or_one() -> contextlib.AbstractContextManager[Any]:
    """By default, tracing takes every dynamic size to be at least 2."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def keeping_signature(program: Any) -> contextlib.AbstractContextManager[Any]:
    """Let an exported program's signature follow the replacement of its nodes."""
    hook = program.graph_signature.get_replace_hook()
    return program.graph_module._set_replace_hook(hook)


def aoti() -> Any:
    """AOTInductor's documented entry points have no public module."""
    from torch import _inductor

    return _inductor


# Accelerators

# The calls in which GradScaler's scale and overflow flag meet a gradient.
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_
fused_steps = torch._fused_sgd_, torch._fused_adagrad_, torch._fused_adam_, torch._fused_adamw_


def is_being_unscaled() -> bool:
    """Whether GradScaler is reading `.grad`, and may keep its scale on a GPU. It has no hook."""
    caller = sys._getframe(2).f_code.co_name
    return caller == "_unscale_grads_" and torch.accelerator.is_available()


def _started_gpus() -> list[int]:
    """The CUDA devices that this process has used. Touching another would take memory on it."""
    if not torch.cuda.is_initialized():
        return []
    is_started = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined, unused-ignore]
    return list(filter(is_started, range(torch.cuda.device_count())))


def wait_for_accelerators() -> None:
    """Wait for every device that this process has used, and start none that it has not."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type != "cuda":
        torch.accelerator.synchronize()
    else:
        for index in _started_gpus():
            torch.cuda.synchronize(index)


def current_streams() -> list[torch.Stream]:
    """This thread's stream on each device in use. The current device's comes last."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    if accelerator.type == "cuda":
        devices = _started_gpus()
    else:  # Apple's GPUs, which have one stream, lack this function
        is_started = getattr(torch.get_device_module(accelerator), "is_initialized", None)
        devices = [*range(torch.accelerator.device_count())] if is_started and is_started() else []
    devices.sort(key=lambda index: index == torch.accelerator.current_device_index())
    return [torch.accelerator.current_stream(index) for index in devices]


# Modules


def is_converting_module() -> bool:
    """Whether a handler was called for `Module.to` or its like, which has no hook.

    The frames between are the handler, `__torch_function__`, any mode, and `Module.to`'s closure.
    """
    frame: Any = sys._getframe(1)
    for _ in range(12):
        if frame is None or frame.f_code is nn.Module._apply.__code__:
            return frame is not None and _is_torchs(frame.f_locals["fn"])
        frame = frame.f_back
    return False


def _is_torchs(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("torch.")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters. Unlike `getattr`, this runs no parametrization."""
    return module._parameters


def weights_of(modules: Iterable[Any]) -> list[Tensor]:
    """Each module's `weight`. Reading that attribute takes a detour through `__getattr__`."""
    return [m._parameters["weight"] if "weight" in m._parameters else m.weight for m in modules]  # noqa: SIM401


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `add_module`, this takes names such as "type" and "items"."""
    return module._modules


def has_forward_hooks(module: nn.Module) -> bool:
    """Hooks can be registered and removed, but not listed."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def load_hooks_of(module: nn.Module) -> dict[int, Any]:
    """The hooks that run before `load_state_dict`. Their handles do not survive pickling."""
    return module._load_state_dict_pre_hooks


# Optimizers


def run_last_before_step(optimizer: torch.optim.Optimizer, hook: Callable[..., Any]) -> None:
    """Register a pre-hook once, and keep it behind any that have been registered since."""
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks[hook] = hook
    hooks.move_to_end(hook)


# Distributed

# The DistributedDataParallel whose forward pass is running, if any.
active_ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module


def before_fully_shard(check: Callable[[Sequence[Tensor]], None]) -> None:
    """Show `check` the parameters that `fully_shard` will replace, before it changes any.

    FSDP has no hook, and does nothing to a parameter that other code does not until it has replaced
    the earlier ones. So this wraps the function in which it lists them.
    """

    def install(fsdp: Any) -> None:
        list_states = fsdp._get_managed_states

        @functools.wraps(list_states)
        def checked(modules: Sequence[nn.Module], *args: Any, **kwargs: Any) -> Any:
            states = list_states(modules, *args, **kwargs)
            try:
                check(states[0])
            except Exception:
                _unmark_for_fsdp(modules)
                raise
            return states

        fsdp._get_managed_states = checked

    _AfterImport("torch.distributed.fsdp._fully_shard._fsdp_init", install)


def _unmark_for_fsdp(modules: Sequence[nn.Module]) -> None:
    """`fully_shard` marks its module first of all, and takes no marked module a second time."""
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    for module in modules:  # which leave out those that are sharded already
        states = vars(module).get(STATE_KEY, {})
        for function in [each for each, state in states.items() if isinstance(state, FSDPState)]:
            del states[function], vars(module)[REGISTRY_KEY][function.__name__]


class _AfterImport:
    """Runs an action on a module as soon as it is imported. Importing FSDP would take a second."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._action(module)

            spec.loader = copy.copy(spec.loader)  # one loader may serve many modules
            spec.loader.exec_module = exec_module
        return spec


# The tensors in a model's output, also inside dataclasses, as DistributedDataParallel finds them.
find_tensors = _find_tensors


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> list[str]:
    """Stop DistributedDataParallel from averaging some tensors, and give all that it leaves out."""
    hidden = [*names, *getattr(module, "_ddp_params_and_buffers_to_ignore", [])]
    module._ddp_params_and_buffers_to_ignore = hidden  # type: ignore[assignment]
    return hidden


def will_rebuild_buckets(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the next forward pass may run a collective, before which the ranks must meet."""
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


def bypass_wrappers(attributes: dict[str, Any]) -> None:
    """Make a module's copy, given by its `vars`, run eagerly and without collectives.

    What `torch.compile` has put there is bound to the original module.
    """
    attributes.pop("_compiled_call_impl", None)
    children = attributes["_modules"]
    if COMPILED_MODULE in children:
        attributes["forward"] = children[COMPILED_MODULE]
    elif "reducer" in attributes and "module" in children:  # DistributedDataParallel
        attributes["forward"] = children["module"]

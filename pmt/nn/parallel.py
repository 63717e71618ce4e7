"""Several trainers: dense layers in torch's DistributedDataParallel, tables on shared shards."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pmt import internals
from pmt.errors import Error, ShardError
from pmt.internals import pytree
from pmt.store.base import Store, Table
from pmt.tensor import ManagedTensor, is_table, rebind, table_of, wrap
from pmt.tensor.tables import colocated_table
from pmt.tensor.tensor import get_grad

_DUMMY = "_pmt_dummy"
_TORCH_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
_AVERAGING = {
    "allreduce_hook",
    "fp16_compress_hook",
    "bf16_compress_hook",
    "powerSGD_hook",
    "batched_powerSGD_hook",
    "quantization_pertensor_hook",
    "quantization_perchannel_hook",
    # DistributedDataParallel registers these itself, for mixed_precision= and for the layers that
    # were given an optimizer in backward.
    "_reducer_allreduce_and_upcast_hook",
    "apply_optim_in_backward_hook",
}
_WRAPPERS = {"fp16_compress_wrapper_hook", "bf16_compress_wrapper_hook"}

_models = weakref.WeakSet[Any]()  # all wrapped ones


class DistributedDataParallel(internals.TwoPartDDP):
    """Torch's `DistributedDataParallel`, for a model that has sharded tables.

    All ranks use one copy of each table. After `backward`, its `.grad` is the mean over the ranks.

    Args:
        module: The model. The other arguments are torch's.

    Raises:
        Error: If the ranks do not share a table's storage, a table has `max_norm`, or
            `process_group` lacks some ranks. `join()` raises it too.

    Example:
        >>> bags = pmt.EmbeddingBag(1000, 16, storage=pmt.Sharded(2))  # doctest: +SKIP
        >>> model = pmt.DistributedDataParallel(bags)  # doctest: +SKIP
    """

    shares_tables = True  # and so needs no gradient of a table in torch's own form
    _other_hook: str | None = None  # the name of a communication hook that may not average
    _recovery: int | None = None  # the passes since an error, until `_end_together` compares them
    _failed_unsynced = False  # whether this rank had that error under no_sync()
    _failed_in_eval = 0  # passes with gradients, whose errors the other ranks have not heard of

    def __init__(self, module: nn.Module, *args: Any, **ddp_options: Any) -> None:
        state: list[tuple[str, Tensor]] = [*module.named_parameters(remove_duplicate=False)]
        state += module.named_buffers(remove_duplicate=False)
        managed = {name: tensor for name, tensor in state if isinstance(tensor, ManagedTensor)}
        several = dist.get_world_size() > 1
        by_store = _by_store(module, managed) if several else {}
        for store, tensors in by_store.items():
            store.share([table_of(tensor) for tensor in tensors])

        # Torch asks for a parameter of the root module by two names.
        ignored = internals.hide_from_ddp(module, [*managed, *(f".{name}" for name in managed)])
        # Torch refuses a model with no dense layer to train, such as a matrix factorisation.
        if not any(tensor.requires_grad for name, tensor in state if name not in ignored):
            device_ids = args[0] if args else ddp_options.get("device_ids")
            dummy = torch.zeros(1, device=_device_of(device_ids, managed.values()))
            module.register_parameter(_DUMMY, nn.Parameter(dummy))
        try:
            super().__init__(module, *args, **ddp_options)
        finally:
            internals.parameters_of(module).pop(_DUMMY, None)

        self._tables = by_store
        self._check_group()
        self._must_average = False  # whether the next backward pass is to end with averaging
        self._averaging = -1  # the backward pass for whose end averaging is already queued
        _models.add(self)
        self._coo = {id(m.weight) for m in _lookups(module) if m.sparse}
        for tensors in by_store.values():
            for tensor in tensors:
                if tensor.requires_grad:
                    owners: Any = weakref.ref(self), weakref.ref(tensor)
                    tensor.register_hook(functools.partial(_before_adding, *owners))

    @functools.partial(internals.eager, recursive=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._other_hook is not None:  # a table may have been unfrozen since
            self._check_hook(self._other_hook)
        if not self._tables:
            return self.prepare_backward(super().forward(*inputs, **kwargs))
        self._check_group()
        syncs = torch.is_grad_enabled() and self.require_backward_grad_sync
        if torch.is_grad_enabled():
            self._must_average = syncs
        # A rank that has failed must not leave the others waiting in one of torch's collectives,
        # which cannot tell them of it. So a barrier comes before each, where all fail together.
        trains = torch.is_grad_enabled() and self.module.training  # one rank may evaluate alone
        try:
            output = self._run(inputs, kwargs, trains, waits=trains and syncs)
        except Exception:
            self._failed_in_eval += torch.is_grad_enabled() and not trains
            # Another rank may have heard of it in another model, and further on in its pass.
            for each in {self, *_models} if trains else ():
                if each._tables.keys() & self._tables:
                    each.require_forward_param_sync, each._recovery = True, 0
            raise
        output = self.prepare_backward(output)  # only now, or one rank alone might expect it
        if syncs:  # this rank takes part even if its batch has used no table
            for leaf in pytree.tree_leaves(output):
                for tensor in internals.find_tensors(leaf):
                    if tensor.grad_fn is not None:
                        tensor.register_hook(self._average_at_end)
        return output

    @functools.partial(internals.eager, recursive=False)
    def _run(self, inputs: Any, kwargs: Any, trains: bool, waits: bool) -> Any:
        if trains:
            self._failed_in_eval = 0
            self._recovery = None if self._recovery is None else self._recovery + 1
        if self.will_sync_module_buffers() or (waits and internals.will_rebuild_buckets(self)):
            self._barrier("begin a forward pass")
        try:
            output = super().forward(*inputs, **kwargs)
        except Exception as error:
            if trains:  # under no_sync(), the others come when they next synchronise
                self._failed_unsynced |= not waits and not isinstance(error, ShardError)
                self._barrier("end a forward pass", error)
            raise
        if waits:
            self._end_together()
        return output

    @internals.eager
    def _end_together(self) -> None:
        """End a pass on all ranks, and check that an earlier error has left them at one batch.

        Under no_sync() they raise at different ones, and a loop may skip just the one that raised.
        """
        own = None if self._recovery is None else (self._recovery, self._failed_unsynced)
        records = list(filter(None, self._barrier("end a forward pass", own)))
        self._recovery, self._failed_unsynced = None, False
        counts = [passes for passes, _ in records]
        if len(set(counts)) > 1 and any(unsynced for _, unsynced in records):
            raise Error(
                f"since the error under no_sync(), the trainers have run {counts} forward passes, "
                "so they are at different batches; the others raise such an error only when they "
                "next synchronise, so catch it around all the passes of a step"
            )

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """As in torch, but if a table trains, only torch's hooks that average are allowed."""
        name = None if _averages(state, hook) else getattr(hook, "__name__", repr(hook))
        if name is not None:
            self._check_hook(name)
        super().register_comm_hook(state, hook)
        self._other_hook = name

    def _check_hook(self, hook: str) -> None:
        for name, tensor in self.module.named_parameters():
            if isinstance(tensor, ManagedTensor) and tensor.requires_grad:
                raise Error(
                    f"the communication hook {hook!r} would not see table {name!r}, whose gradient "
                    "is always the mean over all ranks. Use no hook, or one of torch's that "
                    "average over all ranks, such as allreduce_hook or fp16_compress_hook. For a "
                    "sum, multiply the loss by the number of ranks"
                )

    def _check_group(self) -> None:
        if self._tables and self.process_group.size() != dist.get_world_size():
            raise Error("all ranks share the tables, so process_group must hold all of them")

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise Error(
            "every rank takes part in every step of a sharded table, so join() is not supported; "
            "give a rank that has run out of data empty batches"
        )

    @internals.eager
    def _barrier(self, purpose: str, value: Any = None) -> list[Any]:
        return [store.barrier(purpose, value) for store in self._tables][-1]

    def _average_at_end(self, _: Tensor) -> None:
        if self._averaging != (current := internals.backward_pass()):
            self._averaging = current
            internals.after_backward(self._average)

    def _average(self) -> None:
        """Runs while the layers' gradients travel, before torch's own callback waits for them."""
        self._must_average = False
        failed, self._failed_in_eval = self._failed_in_eval, 0
        try:
            if failed:  # it trains in eval mode after all, so all must have skipped as many
                self._barrier(f"skip {failed} batch(es) that failed in eval mode")
            with internals.without_overrides():
                for store, tensors in self._tables.items():
                    if weights := [tensor for tensor in tensors if tensor.requires_grad]:
                        self._average_on(store, weights)
        except Exception as error:  # which must not skip that callback
            internals.after_backward(functools.partial(_raise, error))

    def _average_on(self, store: Store, weights: list[ManagedTensor]) -> None:
        tables = [weight._table for weight in weights]
        gradients = [get_grad(weight) for weight in weights]
        means = store.average(tables, list(map(_table_of_gradient, tables, gradients)))
        for weight, gradient, mean in zip(weights, gradients, means, strict=True):
            if mean is None:
                continue
            if not is_table(gradient):
                weight.grad = wrap(mean, coo=id(weight) in self._coo)
            elif gradient._table is not mean:
                rebind(gradient, mean)


def _device_of(device_ids: Any, tables: Iterable[ManagedTensor]) -> torch.device:
    """Where the dense layers of a model would be, if it had any."""
    if device_ids:
        return torch.device(device_ids[0])
    return next(filter(None, (table._spec.model_device for table in tables)), torch.device("cpu"))


def _raise(error: Exception) -> NoReturn:
    raise error


def _table_of_gradient(table: Table, gradient: Tensor | None) -> Table | None:
    if is_table(gradient) and gradient._table.colocated(table):
        return gradient._table
    return None if gradient is None else colocated_table(table, gradient)


def _before_adding(
    wrapper: weakref.ref[DistributedDataParallel], weight: weakref.ref[Tensor], addend: Tensor
) -> None:
    """What this rank's backward adds to `.grad` must not reach the other ranks yet."""
    if (owner := wrapper()) is not None and owner._must_average:
        owner._average_at_end(addend)  # the output may have hidden the loss
    gradient = getattr(weight(), "grad", None)
    if is_table(gradient):
        gradient._table.store.unshare(gradient._table)


def _lookups(module: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]


def _by_store(
    module: nn.Module, managed: dict[str, ManagedTensor]
) -> dict[Store, list[ManagedTensor]]:
    """Each table once, under its store. Refuses what cannot be right with several trainers."""
    found: dict[Store, dict[int, ManagedTensor]] = {}
    renormed = {id(m.weight) for m in _lookups(module) if m.max_norm is not None}
    for name, tensor in managed.items():
        store = table_of(tensor).store
        if store.trainers != dist.get_world_size():
            raise Error(
                f"table {name!r} is in {store!r}, which the trainers do not share, so each would "
                "change a copy of its own; give it a storage=pmt.Sharded(num_shards) that is made "
                "in the training function, after torch.distributed is initialised"
            )
        if id(tensor) in renormed:
            raise Error(
                f"table {name!r} has max_norm, by which each trainer's lookup would rewrite rows "
                "while the others read them"
            )
        found.setdefault(store, {})[id(tensor)] = tensor
    return {store: list(tensors.values()) for store, tensors in found.items()}


def _averages(state: object, hook: Callable[..., Any]) -> bool:
    """Whether a communication hook leaves a gradient as the mean over all ranks."""
    # The globals tell where a function was defined. `functools.wraps` copies its other names.
    module = hook.__globals__.get("__name__", "") if inspect.isfunction(hook) else ""
    if not module.startswith(_TORCH_HOOKS):
        return False
    if hook.__name__ in _WRAPPERS:
        return _averages(state, inspect.getclosurevars(hook).nonlocals["hook"])
    group = getattr(state, "process_group", state)
    of_all = not isinstance(group, dist.ProcessGroup) or group.size() == dist.get_world_size()
    return hook.__name__ in _AVERAGING and of_all

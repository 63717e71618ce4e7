"""Moving the embedding tables of an existing model into a store, and back."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from pmt.errors import Error
from pmt.internals import PARAMETER_MARK, is_hook, load_hooks_of, parameters_of, reattach_hooks
from pmt.nn.holders import watch
from pmt.nn.initial import count_writes, initialise
from pmt.nn.ties import Ties, is_repeated
from pmt.store.base import Store
from pmt.tensor import ManagedTensor, from_tensor, is_table, table, table_of
from pmt.tensor.deferring import defer_lookups, stop_deferring
from pmt.tensor.plain import in_ram, is_streamed
from pmt.tensor.tables import blank
from pmt.tensor.tensor import attributes, note_padding, respec

Model = TypeVar("Model", bound=nn.Module)
Chooser = Callable[[str, nn.Module], Store | None]


def manage(model: Model, storage: Store | Chooser | None = None) -> Model:
    """Move the weight of each `nn.Embedding` and `nn.EmbeddingBag` to a storage, in place.

    Call this before the model runs or is compiled. Each parameter stays the same Python object,
    so tied weights and existing optimizers keep working. If the model has sharded tables, the
    lookups in each of its forward passes then go to the shards together.

    A weight on the meta device is initialised in the storage, by its module's `reset_parameters`,
    and in a TorchRec collection by its config's `init_fn`. Run any other initialisation after this
    call. There is a warning if the model has already run one, unless that wrote through `.data`.

    Args:
        model: The module to search.
        storage: Where the rows go; `pmt.Host()` by default. Or a function `(name, module)` that
            returns a storage, or `None` to leave that module as it is. Weights that are already
            managed move only if a storage is given.

    Returns:
        `model`.

    Raises:
        pmt.Error: If a weight is parametrized, is still used by a view or an autograd graph, or
            shares memory in a way that cannot be kept. No weight has changed.

    Example:
        >>> model = pmt.manage(torch.nn.Embedding(100, 8))
        >>> isinstance(model.weight, pmt.ManagedTensor)
        True
    """
    modules = _choose(model, storage)
    moves: dict[int, tuple[Tensor, Tensor]] = {}
    unset, tied = {}, []
    ties = Ties(model)
    for name, (module, store) in modules.items():
        weight = parameters_of(module).get("weight")
        if weight is None or type(weight) not in (nn.Parameter, ManagedTensor):
            raise Error(
                f"cannot manage {name or 'the model'!r}: its weight is not a plain parameter, "
                "as happens under a parametrization or another library's sharding"
            )
        if id(weight) in moves or (is_table(weight) and store in (None, table_of(weight).store)):
            continue
        if weight.is_meta:
            managed = table(weight.shape[0], weight.shape[1], weight.dtype, store)
            unset[name] = module, count_writes(weight)
        else:
            managed = from_tensor(weight, store)
        table_of(managed).rename((is_table(weight) and table_of(weight).label) or name or None)
        sharers = ties.sharers(weight, name or "the model")
        moves.update({id(sharer): (sharer, managed) for sharer in sharers})
        if len(sharers) > 1:
            tied.append(weight)
    _swap(list(moves.values()))
    for weight in tied:
        respec(weight, tied=True)
    for module, _ in modules.values():
        keep_managed(module)
    if modules:
        _check_loads(model)  # only a hook on the whole model sees all of its ties
    watch(model)
    weights = (
        parameters_of(m).get("weight") for m in _embeddings(model).values() if m is not model
    )
    if any(is_table(weight) and table_of(weight).store.remote for weight in weights):
        defer_lookups(model)
    if unset:
        initialise(model, unset)
    return model


def _embeddings(model: nn.Module) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}


def _choose(
    model: nn.Module, storage: Store | Chooser | None
) -> dict[str, tuple[nn.Embedding | nn.EmbeddingBag, Store | None]]:
    """The modules to manage, by name, each with its storage."""
    found = _embeddings(model)
    if not found:
        message = f"this {type(model).__name__} has no nn.Embedding or nn.EmbeddingBag to manage"
        warnings.warn(message, stacklevel=3)
    if not callable(storage) or isinstance(storage, type):  # `table` names a wrong storage
        return {name: (module, cast(Store, storage)) for name, module in found.items()}
    choices = {name: storage(name, module) for name, module in found.items()}
    owners: dict[int, str] = {}
    for name, module in found.items():
        first = owners.setdefault(id(parameters_of(module).get("weight", module)), name)
        if repr(choices[first]) != repr(choices[name]):
            raise Error(
                f"{first!r} and {name!r} share one weight, which cannot be both in "
                f"{choices[first]} and in {choices[name]}"
            )
    return {name: (found[name], store) for name, store in choices.items() if store is not None}


def unmanage(model: Model) -> Model:
    """Turn each managed parameter back into a plain one, in place.

    The rows go to the device where plain torch would have them, such as the GPU after
    `model.cuda()`. Each parameter stays the same Python object, and keeps its gradient.

    Args:
        model: The module to search. It is also the return value.

    Raises:
        pmt.Error: If a lazy table is too large to copy, or a weight is still used by a view or an
            autograd graph.

    Example:
        >>> type(pmt.unmanage(pmt.Embedding(100, 8)).weight)
        <class 'torch.nn.parameter.Parameter'>
    """
    managed = [p for p in model.parameters() if isinstance(p, ManagedTensor)]
    plain = {table_of(weight): weight for weight in managed}
    copies = {rows: w.full_tensor(w._spec.model_device).detach() for rows, w in plain.items()}
    _swap([(weight, copies[table_of(weight)]) for weight in managed])
    watch(model)
    for module in model.modules():
        stop_deferring(module)
        hooks = load_hooks_of(module)
        for key in [key for key, hook in hooks.items() if is_hook(hook, _adopt)]:
            del hooks[key]
    return model


def _swap(moves: list[tuple[Tensor, Tensor]]) -> None:
    """Give each parameter the class and content of its replacement: all of them, or none."""
    pairs = []
    for old, values in moves:
        new = nn.Parameter(values, old.requires_grad)
        vars(new).update({k: v for k, v in attributes(old).items() if k != PARAMETER_MARK})
        if isinstance(old, ManagedTensor):
            note_padding(new, *old._spec.padding)
        if old.grad_dtype != old.dtype:
            new.grad_dtype = old.grad_dtype
        if old.grad is not None:
            new.grad = _gradient_for(new, old.grad)
        pairs.append((old, new))
    for done, (old, new) in enumerate(pairs):
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError as error:
            for pair in pairs[:done]:
                torch.utils.swap_tensors(*pair)
            raise Error(
                "cannot replace a weight while a view, an autograd graph or a compiled function "
                f"still refers to it; call this before the model runs ({error})"
            ) from error
    for weight, _ in pairs:
        reattach_hooks(weight)


def _gradient_for(weight: Tensor, gradient: Tensor) -> Tensor:
    if isinstance(weight, ManagedTensor):
        lazy = gradient.is_sparse or not in_ram(weight) or is_streamed(gradient)
        managed: Any = blank(weight, gradient.dtype, lazy).copy_(gradient)
        return respec(managed, coo=gradient.is_sparse)
    if isinstance(gradient, ManagedTensor):
        gradient = gradient.coalesce() if gradient.is_sparse else gradient.full_tensor()
    return gradient.to(weight.device)


def keep_managed(module: nn.Embedding | nn.EmbeddingBag) -> None:
    """Note a module's padding row, and keep its weight managed when a state is assigned to it."""
    note_padding(module.weight, module.padding_idx)
    _check_loads(module)


def _check_loads(module: nn.Module) -> None:
    if not any(is_hook(hook, _adopt) for hook in load_hooks_of(module).values()):
        module.register_load_state_dict_pre_hook(_adopt)


def _adopt(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Before `load_state_dict(assign=True)`, refuse to cut a tie within this module, and copy the
    new value of its own table into that table's store.

    Pickled models name this function, so it may not move.
    """
    if not metadata.get("assign_to_params_buffers"):
        return
    parameters = [each for _, each in module.named_parameters(remove_duplicate=False)]
    for name, each in _embeddings(module).items():
        key = prefix + f"{name}.weight".removeprefix(".")
        weight, value = parameters_of(each).get("weight"), state.get(key)
        if not is_table(weight) or not isinstance(value, Tensor) or value.shape != weight.shape:
            continue
        if not (is_table(value) and value._table.store is weight._table.store):
            tied = weight._spec.tied or is_repeated(weight, parameters)
            if tied or is_repeated(value, state.values()):
                raise Error(f"assign=True would untie {key!r}; load without it")
            if each is module:
                state[key] = value = from_tensor(value, weight._table.store)
        if is_table(value):
            note_padding(respec(value, registered=False), *weight._spec.padding)

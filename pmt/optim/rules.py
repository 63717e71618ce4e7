"""pmt's optimizers. On a table each touches only the rows in the gradient, weight decay too."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from pmt.errors import Error
from pmt.optim.base import FusedOptimizer
from pmt.store.base import Rule
from pmt.store.local.reference import ftrl


def _steps_before(state: dict[str, Any]) -> list[Tensor]:
    return [torch.tensor(int(state["step"]) - 1, dtype=torch.float64, device="cpu")]


def _decayed(rule: Rule, parameter: Tensor, gradient: Tensor) -> Tensor:
    return parameter * rule.weight_decay + gradient if rule.weight_decay else gradient


class SGD(FusedOptimizer):
    """`torch.optim.SGD` without momentum, for managed tables and plain parameters together.

    Args:
        params: Parameters or parameter groups, as in torch.
        lr: The learning rate.
        weight_decay: An L2 penalty. On a table it reaches only the rows in the gradient.
        admit_after: With k, a row of a lazy table is first updated in the kth step whose gradient
            holds its id. Until then it reads as its initial value, and only a counter takes memory.
        momentum: Must be 0.

    Raises:
        pmt.Error: If a group has `momentum`, `dampening`, `nesterov`, `maximize` or
            `differentiable`. For those, use `torch.optim.SGD`, which takes managed tables too.

    Example:
        >>> table = pmt.Embedding(100, 8)
        >>> optimizer = pmt.optim.SGD(table.parameters(), lr=0.1)
        >>> table(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
    """

    _UNSUPPORTED = FusedOptimizer._UNSUPPORTED | {"momentum", "dampening", "nesterov"}

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float = 0,
        *,
        admit_after: int = 1,
        momentum: float = 0,
    ) -> None:
        # With this among the defaults, a scheduler that cycles it gets an error that helps.
        settings = {"weight_decay": weight_decay, "admit_after": admit_after, "momentum": momentum}
        super().__init__(params, lr=lr, **settings)

    def _rule(self, group: dict[str, Any]) -> Rule:
        return Rule("sgd", float(group["lr"]), weight_decay=float(group["weight_decay"]))

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        parameter.add_(_decayed(rule, parameter, gradient), alpha=-rule.lr)


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad`, for managed tables and plain parameters together.

    It keeps a sum of squared gradients for each value, which is as large as the table again.

    Args:
        params, lr, weight_decay, admit_after: As for `pmt.optim.SGD`.
        eps: Added to the square root of the sum.

    Raises:
        pmt.Error: If a group has `lr_decay`, `initial_accumulator_value`, `maximize` or
            `differentiable`. For those, use `torch.optim.Adagrad`, which takes managed tables too.

    Example:
        >>> table = pmt.Embedding(100, 8)
        >>> optimizer = pmt.optim.Adagrad(table.parameters(), lr=0.1)
        >>> table(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
    """

    _STATE = ("sum",)
    _UNSUPPORTED = FusedOptimizer._UNSUPPORTED | {"lr_decay", "initial_accumulator_value"}

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        eps: float = 1e-10,
        weight_decay: float = 0,
        *,
        admit_after: int = 1,
    ) -> None:
        super().__init__(params, lr=lr, eps=eps, weight_decay=weight_decay, admit_after=admit_after)

    def _rule(self, group: dict[str, Any]) -> Rule:
        name: Any = "rowwise_adagrad" if self._ROW_WISE else "adagrad"
        return Rule(name, float(group["lr"]), float(group["eps"]), float(group["weight_decay"]))

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        gradient = _decayed(rule, parameter, gradient)
        if not gradient.is_sparse and not gradient.is_complex():  # torch's ops, without its checks
            root = state["sum"].addcmul_(gradient, gradient).sqrt().add_(rule.eps)
            parameter.addcdiv_(gradient, root, value=-rule.lr)
            return
        settings: Any = {"lr": rule.lr, "eps": rule.eps, "weight_decay": 0, "lr_decay": 0}
        tensors = [parameter], [gradient], [state["sum"]], _steps_before(state)
        adagrad(*tensors, **settings, has_sparse_grad=gradient.is_sparse, maximize=False)


class RowWiseAdagrad(Adagrad):
    """FBGEMM's exact row-wise Adagrad: one sum for each row, of its mean squared gradient.

    A table's state is therefore one column wide. Plain parameters get ordinary Adagrad.

    Args:
        params, lr, eps, weight_decay, admit_after: As for `pmt.optim.Adagrad`.

    Raises:
        pmt.Error: For the options that `pmt.optim.Adagrad` refuses.

    Example:
        >>> table = pmt.Embedding(100, 8)
        >>> optimizer = pmt.optim.RowWiseAdagrad(table.parameters(), lr=0.1)
        >>> table(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[table.weight]["sum"].shape
        torch.Size([100, 1])
    """

    _ROW_WISE = True

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        admit_after: int = 1,
    ) -> None:
        super().__init__(params, lr, eps, weight_decay, admit_after=admit_after)


class LazyAdam(FusedOptimizer):
    """`torch.optim.SparseAdam` on tables and Adam on plain parameters, with AdamW's decay.

    On a table, only the rows in the gradient move, decay and have their moments updated.

    Args:
        params, lr, admit_after: As for `pmt.optim.SGD`.
        betas, eps, weight_decay: As for `torch.optim.AdamW`.

    Raises:
        pmt.Error: If a group has `amsgrad`, `maximize`, `capturable`, `differentiable`, or Adam's
            L2 weight decay. For those, use `torch.optim.Adam`, which takes managed tables too.

    Example:
        >>> table = pmt.Embedding(100, 8)
        >>> optimizer = pmt.optim.LazyAdam(table.parameters())
        >>> table(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
    """

    _STATE = ("exp_avg", "exp_avg_sq")
    _UNSUPPORTED = FusedOptimizer._UNSUPPORTED | {"amsgrad", "capturable"}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        admit_after: int = 1,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, admit_after=admit_after
        )

    def _rule(self, group: dict[str, Any]) -> Rule:
        beta1, beta2 = map(float, group["betas"])
        if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
            raise Error(
                f"a parameter group has weight_decay={group['weight_decay']!r} as Adam's L2 "
                "penalty, but LazyAdam decays as AdamW does; set decoupled_weight_decay=True in "
                "the group to accept that, or use torch.optim.Adam"
            )
        lr, eps, decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
        return Rule("adam", lr, eps, decay, beta1, beta2)

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        moments = [state["exp_avg"]], [state["exp_avg_sq"]]
        names = "lr", "eps", "weight_decay", "beta1", "beta2"
        settings: Any = {name: getattr(rule, name) for name in names}
        settings |= {"decoupled_weight_decay": True, "amsgrad": False, "maximize": False}
        adam([parameter], [gradient.to_dense()], *moments, [], _steps_before(state), **settings)


class FTRL(FusedOptimizer):
    """FTRL-Proximal, whose L1 penalty makes the weights of a wide model exactly zero.

    It is Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013). Its
    `z` starts at the value that gives the weight as it is at its first update, also after an
    eviction, so a pretrained row is kept. From then on, each update computes the weight from `z`
    and `n`. On a table, only the rows in the gradient move.

    Args:
        params, admit_after: As for `pmt.optim.SGD`.
        lr: The paper's alpha.
        beta: Added to the square root of `n`, the sum of squared gradients.
        l1, l2: The strengths of the two penalties.

    Raises:
        ValueError: If `lr` is not positive, or another setting is negative.
        pmt.Error: If a group has `weight_decay`, `maximize` or `differentiable`.

    Example:
        >>> wide = pmt.EmbeddingBag(2**40, 1, mode="sum", storage=pmt.Host(lazy=True))
        >>> _ = torch.nn.init.zeros_(wide.weight)
        >>> optimizer = pmt.optim.FTRL(wide.parameters(), lr=0.5, l1=1.0)
        >>> wide(torch.tensor([[7, 7, 7, 8]])).sum().backward()
        >>> optimizer.step()
        >>> wide.weight[[7, 8]].tolist()
        [[-0.25], [0.0]]
    """

    _STATE = ("z", "n")
    _UNSUPPORTED = FusedOptimizer._UNSUPPORTED | {"weight_decay"}

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        *,
        admit_after: int = 1,
    ) -> None:
        super().__init__(params, lr=lr, beta=beta, l1=l1, l2=l2, admit_after=admit_after)

    def _rule(self, group: dict[str, Any]) -> Rule:
        lr, beta, l1, l2 = (float(group[name]) for name in ("lr", "beta", "l1", "l2"))
        if not 0 < lr < math.inf:
            raise ValueError(f"FTRL divides by lr, which must be positive, but is {lr}")
        for name in "beta", "l1", "l2":
            if not 0 <= group[name] < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {group[name]}")
        return Rule("ftrl", lr, beta, l1=l1, l2=l2)

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        parameter.copy_(ftrl(rule, parameter, gradient.to_dense(), state["z"], state["n"]))

    def _widens(self, parameter: Tensor) -> bool:
        return parameter.itemsize == 2  # in 16 bits, the difference of two roots would be lost

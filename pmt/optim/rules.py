"""The four optimizers. On a table each touches only the rows in the gradient, weight decay too.

With `admit_after=k`, a lazy table's row is first updated in the kth step whose gradient holds its
id. Until then it reads as its initial value, and only a counter takes memory.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from pmt.optim.base import FusedOptimizer
from pmt.store.base import Rule


def _steps_before(state: dict[str, Any]) -> list[Tensor]:
    return [torch.tensor(state["step"] - 1, dtype=torch.float64, device="cpu")]


def _decayed(rule: Rule, parameter: Tensor, gradient: Tensor) -> Tensor:
    return parameter * rule.weight_decay + gradient if rule.weight_decay else gradient


class SGD(FusedOptimizer):
    """`torch.optim.SGD` without momentum."""

    def __init__(
        self, params: ParamsT, lr: float, weight_decay: float = 0, *, admit_after: int = 1
    ) -> None:
        super().__init__(params, lr=lr, weight_decay=weight_decay, admit_after=admit_after)

    def _rule(self, group: dict[str, Any]) -> Rule:
        return Rule("sgd", float(group["lr"]), weight_decay=group["weight_decay"])

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        parameter.add_(_decayed(rule, parameter, gradient), alpha=-rule.lr)


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad`, with a sum of squared gradients for each value."""

    _STATE = ("sum",)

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
        return Rule(name, float(group["lr"]), group["eps"], group["weight_decay"])

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        gradient = _decayed(rule, parameter, gradient)
        options: Any = {"lr": rule.lr, "eps": rule.eps, "weight_decay": 0, "lr_decay": 0}
        tensors = [parameter], [gradient], [state["sum"]], _steps_before(state)
        adagrad(*tensors, **options, has_sparse_grad=gradient.is_sparse, maximize=False)


class RowWiseAdagrad(Adagrad):
    """FBGEMM's exact row-wise Adagrad: one sum for each row, of its mean squared gradient.

    Plain parameters get ordinary Adagrad.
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
    """`torch.optim.SparseAdam` on tables and Adam on plain parameters, with AdamW's decay."""

    _STATE = ("exp_avg", "exp_avg_sq")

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
        return Rule("adam", float(group["lr"]), group["eps"], group["weight_decay"], beta1, beta2)

    def _step_plain(self, rule: Rule, parameter: Tensor, gradient: Tensor, state: Any) -> None:
        moments = [state["exp_avg"]], [state["exp_avg_sq"]]
        names = "lr", "eps", "weight_decay", "beta1", "beta2"
        options: Any = {name: getattr(rule, name) for name in names}
        options |= {"decoupled_weight_decay": True, "amsgrad": False, "maximize": False}
        adam([parameter], [gradient.to_dense()], *moments, [], _steps_before(state), **options)

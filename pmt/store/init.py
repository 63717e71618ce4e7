"""Initial values, as a pure function of (seed, row, column)."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pmt_kernels import constants


class Init(NamedTuple):
    """Each value is `shift + scale * z`, where z is 0, uniform on [0, 1) or standard normal."""

    distribution: Literal["constant", "uniform", "normal"]
    shift: float
    scale: float = 0.0
    seed: int = 0  # below 2**63


ZEROS = Init("constant", 0.0)


def initial_rows(init: Init, ids: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """The initial [len(ids), dim] rows in torch's own ops, which an export can trace.

    The kernels compute the same function, to within the rounding of their logarithm and cosine.
    Stored lazy tables depend on it, so it must never change.
    """
    if init.distribution == "constant":
        return torch.full((ids.shape[0], dim), init.shift, dtype=dtype, device=ids.device)
    key = row_keys(init.seed, ids).unsqueeze(1)
    columns = torch.arange(dim, device=ids.device) * constants.GOLDEN_32
    counter = _mix32(key + columns) ^ _shift_right(key, 32)
    z = (_mix32(counter) >> 8).float() * 2.0**-24
    if init.distribution == "normal":  # Box and Muller's transform
        half_turns = (_mix32(counter + constants.GOLDEN_32) >> 8).float() * 2.0**-24
        z = torch.sqrt(-2 * torch.log(1 - z)) * torch.sin((half_turns - 0.5) * math.pi)
    return (z.to(torch.promote_types(dtype, torch.float32)) * init.scale + init.shift).to(dtype)


def row_keys(seed: int, ids: Tensor) -> Tensor:
    """64 random bits for each row."""
    return mix64(ids * _signed(constants.GOLDEN_64) + seed)


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift int64 values as if they had no sign."""
    return (x >> bits) & ((1 << 64 - bits) - 1)


def mix64(x: Tensor) -> Tensor:
    x = (x ^ _shift_right(x, 30)) * _signed(constants.MIX_64_A)
    x = (x ^ _shift_right(x, 27)) * _signed(constants.MIX_64_B)
    return x ^ _shift_right(x, 31)


def _mix32(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * constants.MIX_32_A & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * constants.MIX_32_B & 0xFFFFFFFF
    return x ^ (x >> 16)

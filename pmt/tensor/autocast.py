"""An accelerator's autocast, for calls that pmt runs on the CPU or in blocks, which escape it.

The lists are torch's for CUDA. They have only the calls that can take several tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.amp import is_autocast_available

LOW_PRECISION = {
    *("matmul", "__matmul__", "linalg_matmul", "mm", "mv", "bmm", "linear", "einsum", "prelu"),
    *("addmm", "addmv", "addr", "addbmm", "baddbmm", "chain_matmul", "linalg_multi_dot"),
    *("linalg_vecdot", "scaled_dot_product_attention", "convolution", "conv_tbc"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
FLOAT32 = {
    *("pow", "dist", "cdist", "cosine_similarity", "pairwise_distance"),
    *("layer_norm", "native_layer_norm", "rms_norm", "group_norm", "kl_div"),
    *("l1_loss", "smooth_l1_loss", "huber_loss", "mse_loss", "binary_cross_entropy_with_logits"),
    *("nll_loss", "nll_loss_nd", "poisson_nll_loss", "cross_entropy_loss", "soft_margin_loss"),
    *("cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss"),
    *("multi_margin_loss", "multilabel_margin_loss", "triplet_margin_loss"),
}
WIDEST = {
    *("dot", "vdot", "inner", "tensordot", "bilinear", "cross", "addcdiv", "addcmul"),
    *("atan2", "arctan2", "grid_sampler", "index_put", "scatter_add"),
}


def is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def dtype_for(name: str, operands: Sequence[Tensor], device: torch.device) -> torch.dtype | None:
    """The dtype to which a device's autocast brings a call's eligible operands, if it does."""
    if not (is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)):
        return None
    low = torch.get_autocast_dtype(device.type)
    if name in LOW_PRECISION:
        return low
    if name in WIDEST:
        return low if all(x.dtype == low for x in filter(is_eligible, operands)) else torch.float32
    return torch.float32 if name in FLOAT32 else None

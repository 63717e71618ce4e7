"""Under the device's autocast, a table gives the dtypes and values of a plain weight there."""

import pytest
import torch

from tests.device.isolated.test_operations import MOVED, twins
from tests.device.standin import DEVICE, NAME
from tests.helpers import assert_same
from tests.tensor.test_operations import each

pytestmark = pytest.mark.usefixtures("small_blocks")

PRODUCTS = """
    F.linear(x, w, w[:, 0]) | torch.mv(w[1:], x[0]) | torch.einsum('bd,nd->bn', x[:, 1:], w[:, 1:])
    torch.einsum('bd,nd->bn', x, w) | torch.einsum('bn,nd->bd', [p, w]) | torch.mv(w, x[0])
    w.T.mv(p[0]) | torch.bmm(x[None], w.T[None]) | torch.addmm(p, x, w.T, beta=2) | x @ w.T | p @ w
    w @ x[0] | w.mm(x.T) | w.mv(vec=x[0]) | F.linear(w, x, x[:, 0]) | F.linear(w, x[0])
    torch.tensordot(x, w, ([1], [1])) | torch.inner(x, w) | torch.matmul(input=x, other=w.T)
    F.linear(x, w) | F.linear(x[None], w, p[0]) | F.linear(w, x) | torch.linalg.matmul(x, w.T)
    torch.linalg.multi_dot([p, w, x.T]) | torch.linalg.vecdot(w, x[0]) | x @ w[:5].T
    w.abs() ** x[0, 0].abs() | torch.addcmul(x[0], w, x[1]) | w * x[0]
"""
ON_A_BUFFER = """
    torch.addmv(p[0], w, x[0]) | torch.baddbmm(p[None], x[None], w.T[None]) | torch.dist(w, full)
    torch.cdist(x, w) | F.cosine_similarity(x[:1], w) | F.pairwise_distance(x[:1], w)
    F.scaled_dot_product_attention(x[None], w[None], w[None]) | F.layer_norm(w, [4], x[0])
"""


def check(expression, storage, low, operands, table=torch.float32, device=NAME):
    names = MOVED | {name: MOVED[name].to(operands) for name in ("x", "p", "full")}
    results = []
    for w in twins(storage):
        w = w.to(table).requires_grad_()
        x = names["x"].clone().requires_grad_()
        with torch.autocast(device, low):
            out = eval(expression, names | {"w": w, "x": x})
        out.backward(torch.ones(out.shape, dtype=out.dtype, device=out.device))
        results.append((out, w.grad, x.grad))
    for ours, theirs in zip(*results, strict=True):
        error = 8 * torch.finfo(low).eps
        assert_same(ours, theirs, rtol=error, atol=error, check_device=False)


@pytest.mark.parametrize("expression", each(PRODUCTS))
def test_products_follow_the_devices_autocast(storage, expression):
    check(expression, storage, torch.float16, torch.float16)
    check(expression, storage, torch.bfloat16, torch.float32)


@pytest.mark.parametrize("storage", ["host"], indirect=True)
@pytest.mark.parametrize("table", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("expression", each(PRODUCTS) + each(ON_A_BUFFER))
def test_any_op_on_a_buffer_follows_it(storage, expression, table):
    check(expression, storage, torch.float16, torch.float16, table)


@pytest.mark.parametrize("expression", ["torch.einsum('bd,nd->bn', x, w)", "torch.mv(w, x[0])"])
def test_it_leaves_float64_alone_and_the_cpus_autocast_does_not_apply(storage, expression):
    check(expression, storage, torch.float16, torch.float64, torch.float64)
    check(expression, storage, torch.bfloat16, torch.float32, device="cpu")


def test_the_stand_in_casts_as_cuda_does():
    x = torch.ones(2, 2, device=DEVICE)
    with torch.autocast(NAME, torch.float16):
        assert x.mv(x[0]).dtype == torch.float16 and x.cpu().mv(x[0].cpu()).dtype == torch.float32
        assert x.half().exp().dtype == torch.inner(x, x.half()).dtype == torch.float32

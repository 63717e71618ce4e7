"""The noise of stochastic rounding repeats with the seed, and differs between tables."""

import torch

import pmt


def test_equal_tables_in_one_optimizer_are_rounded_independently():
    def stepped():
        torch.manual_seed(0)
        tables = [pmt.table(500, 8, torch.bfloat16).fill_(1).requires_grad_() for _ in range(2)]
        sum(torch.embedding(w, torch.arange(500)).sum() for w in tables).backward()
        pmt.optim.SGD(tables, lr=2**-9).step()  # halfway to the next value below 1
        return torch.stack([w.detach().full_tensor() for w in tables])

    first, second = both = stepped()
    assert 0.4 < (first == second).float().mean() < 0.6
    assert torch.equal(stepped(), both)

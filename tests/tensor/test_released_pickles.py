"""A model that release 0.1 pickled must open for ever. Never regenerate the fixture."""

import io
import json
from pathlib import Path

import pytest
import torch

import pmt
from pmt_kernels import threads

FIXTURE = Path(__file__).parent / "release_0_1"


def step(model, optimizer):
    optimizer.zero_grad()
    pooled = model["tables"](torch.tensor([1, 4, 6, 6]), torch.arange(5))
    rows = model["hashed"](torch.tensor([3, 2**39])) + model["words"](torch.tensor([0, 5]))
    loss = model["top"](pooled).square().sum() + rows.square().sum()
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("pickled_again", [False, True])
def test_it_opens_and_trains_as_it_did(pickled_again):
    saved = torch.load(FIXTURE / "model.pt", weights_only=False)
    if pickled_again:
        torch.save(saved, file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model = saved["model"]
    losses = [step(model, saved["optimizer"]) for _ in range(3)]
    assert losses == pytest.approx(json.loads((FIXTURE / "losses.json").read_text()), rel=1e-6)
    assert model["twin"].weight is model["words"].weight
    with pytest.raises(IndexError, match="table 'user'"):
        model["tables"](torch.tensor([5, 0]), torch.arange(3))
    with pytest.raises(pmt.Error, match="would untie"):
        model["words"].load_state_dict({"weight": torch.ones(6, 2)}, assign=True)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_unpickled_collection_steps_in_two_launches(monkeypatch, lazy):
    tables = {f"t{number}": (9, 4) for number in range(26)}
    torch.save(pmt.EmbeddingBagCollection(tables, storage=pmt.Host(lazy)), file := io.BytesIO())
    model, launches, run = (
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        [],
        threads.run,
    )
    monkeypatch.setattr(threads, "run", lambda *args: launches.append(run(*args)))
    model(torch.ones(26, dtype=torch.long), torch.arange(27)).sum().backward()
    pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1).step()
    assert len(launches) == 2

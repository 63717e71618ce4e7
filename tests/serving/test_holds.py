"""A served model tells which ids have rows of their own."""

import pytest
import torch

import pmt


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (pmt.Embedding(99, 4, storage=pmt.Host(True)) for _ in range(2))
        self.dense = torch.nn.Embedding(99, 4)

    def forward(self, ids):
        return self.first(ids) + self.second(ids) + self.dense(ids)


def test_holds_follows_updates_and_checks_its_arguments(tmp_path):
    model, ids = Model(), torch.tensor([[1, 2], [3, 98]])
    model.first.weight.data[1] = model.second.weight.data[2] = 1.0
    pmt.export(model, (ids,), tmp_path / "full", check=False)
    served = pmt.load_exported(tmp_path / "full")
    assert served.holds("first.weight", ids).tolist() == [[True, False], [False, False]]
    assert served.holds("second.weight", ids.int()).tolist() == [[False, True], [False, False]]
    assert served.holds("dense.weight", ids).all()
    assert served.holds("first.weight", ids[:0]).shape == (0, 2)

    pmt.evict(model.second, ids=[2])
    model.second.weight.data[98] = 1.0
    pmt.export(model, (ids,), tmp_path / "delta", base=tmp_path / "full", check=False)
    served.update(tmp_path / "delta")
    assert served.holds("second.weight", ids).tolist() == [[False, False], [False, True]]

    for bad in -1, 99:
        with pytest.raises(IndexError, match=f"id {bad} is out of range for table 'first.weight'"):
            served.holds("first.weight", torch.tensor([bad]))
    with pytest.raises(KeyError, match=r"first\.weight"):
        served.holds("first", ids)
    with pytest.raises(TypeError, match="float32"):
        served.holds("first.weight", ids.float())


@pytest.mark.parametrize("count", [0, 1, 6, 13, 5000])
def test_the_index_finds_every_stored_row_and_no_other(count, tmp_path):
    """Of so many rows, some overflow their bucket, and some the one after that."""
    model = pmt.Embedding(2**48, 1, storage=pmt.Host(lazy=True))
    ids = torch.cat([torch.tensor([0, 2**48 - 1]), torch.randint(2**48, (9000,))])
    with torch.no_grad():
        model.weight.fill_(-1)
        model.weight[ids[:count]] = torch.arange(float(count))[:, None]
    pmt.export(model, (ids[:3],), tmp_path, check=False)
    assert pmt.load_exported(tmp_path)(ids).flatten().tolist() == [
        number if number < count else -1 for number in range(len(ids))
    ]

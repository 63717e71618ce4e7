"""`load(strict=False)` restores what fits, and leaves the rest as it was."""

import pytest
import torch
from torch import nn

import pmt
from tests.checkpoint.models import STORAGES, assert_same, snapshot

KINDS = [*STORAGES, "plain"]


def build(kind, optimizer=pmt.optim.Adagrad, dim=4, **rows):
    model = nn.ModuleDict(
        {name: nn.Embedding(count, dim, device="meta") for name, count in rows.items()}
    )
    if kind == "plain":
        model.to_empty(device="cpu").apply(lambda m: getattr(m, "reset_parameters", int)())
    else:
        pmt.manage(model, STORAGES[kind]())
    return model, optimizer([{"params": table.parameters()} for table in model.values()], lr=0.1)


def learn(model, optimizer, ids):
    optimizer.zero_grad()
    sum(table(torch.tensor(ids)).sin().sum() for table in model.values()).backward()
    optimizer.step()


@pytest.mark.parametrize("optimizer", [pmt.optim.Adagrad, torch.optim.Adam])
@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("source", ["host", "2 lazy by row", "plain"])
def test_tables_may_grow_shrink_come_and_go(tmp_path, source, target, optimizer):
    saved = build(source, optimizer, grown=10, shrunk=20, gone=12)
    learn(*saved, [1, 2, 9])
    saved[1].param_groups[1]["lr"] = 0.3
    pmt.save(tmp_path, *saved)
    loaded = build(target, optimizer, new=14, shrunk=13, grown=15)
    learn(*loaded, [2, 3, 12])
    old, own = snapshot(*saved), snapshot(*loaded)

    with pytest.raises(pmt.CheckpointError, match="strict=False"):
        pmt.load(tmp_path, *loaded)
    with pytest.warns(UserWarning, match="new.*gone.*shrunk.* 20 rows.*grown.* 10 rows") as caught:
        pmt.load(tmp_path, *loaded, strict=False)

    assert len(caught) == 1
    assert [group["lr"] for group in loaded[1].param_groups] == [0.1, 0.3, 0.1]
    for name, value in snapshot(*loaded).items():
        if name.startswith("new"):
            assert_same(value, own[name])
        elif "last_step" not in name and value.dim():
            rows = min(len(value), len(old[name]))
            assert_same(value[:rows], old[name][:rows])
            kept = [12] if "lazy" in source and "lazy" in target else slice(rows, None)
            if name.startswith("grown"):
                assert_same(value[kept], own[name][kept])
    learn(*loaded, [0, 12])


def test_a_lazy_tables_new_rows_take_the_checkpoints_initialiser(tmp_path):
    torch.manual_seed(1)
    pmt.save(tmp_path, build("lazy", table=10)[0])
    torch.manual_seed(1)
    expected, loaded = (build("lazy", table=2**40)[0] for _ in range(2))
    with pytest.warns(UserWarning, match="10 rows"):
        pmt.load(tmp_path, loaded, strict=False)
    ids = torch.tensor([3, 10, 2**39])
    assert_same(loaded.table(ids), expected.table(ids))


def test_another_width_or_a_layer_of_another_size_is_still_refused(tmp_path):
    pmt.save(tmp_path / "table", build("host", table=10)[0])
    with pytest.raises(pmt.CheckpointError, match=r"\[10, 4\] in it"):
        pmt.load(tmp_path / "table", build("host", dim=5, table=12)[0], strict=False)
    pmt.save(tmp_path / "layer", nn.Linear(3, 2, bias=False))
    with pytest.raises(pmt.CheckpointError, match=r"\[2, 3\] in it"):
        pmt.load(tmp_path / "layer", nn.Linear(3, 5, bias=False), strict=False)


def test_a_checkpoint_that_fits_gives_no_warning(tmp_path, recwarn):
    pmt.save(tmp_path, *build("host", table=10))
    pmt.load(tmp_path, *build("lazy", table=10), strict=False)
    assert not recwarn

"""The public part of `pmt.files` lists and removes checkpoints, on disk and in a bucket alike."""

import pytest
import torch

import pmt


@pytest.mark.parametrize("where", ["tmp_path", "s3"])
def test_old_checkpoints_are_listed_and_removed(request, where):
    path = f"{request.getfixturevalue(where)}/run"
    run, model = pmt.files.location_of(path), torch.nn.Linear(1, 1)
    assert str(run) == path and run / "1/.." == run == pmt.files.location_of(run)
    assert run.names() == set()
    for step in 1, 2, 10:
        pmt.save(run / str(step), model, extra=step)
    assert run.names() == {"1", "2", "10"}
    assert run.has("1/checkpoint.json") and not run.has("1")

    run.remove(name for name in ["1", "2", "never there"])
    assert run.names() == {"10"}
    assert pmt.load(run / "10", model) == 10

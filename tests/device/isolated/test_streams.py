"""Under a stream of the caller's, all of pmt's work on the device goes to that stream."""

import pytest
import torch
from torch import nn

import pmt
from tests.device.standin import DEVICE, traffic
from tests.device.stores import OnDevice
from tests.ray_fixtures import in_process


class Model(nn.ModuleList):
    def forward(self, ids):
        return sum(table(ids) for table in self)


@pytest.mark.parametrize("shards", [0, 2])
def test_saving_loading_and_exporting_stay_on_the_callers_stream(shards, tmp_path):
    storage = in_process(shards, OnDevice()) if shards else OnDevice()
    model = Model(pmt.EmbeddingBag(5000, 16, storage=storage) for _ in range(8))
    optimizer, ids = pmt.optim.Adagrad(model.parameters(), lr=0.1), torch.ones(2, 3).long()
    model(ids.to(DEVICE)).sum().backward()
    optimizer.step()
    for action in (
        lambda: pmt.save(tmp_path / "run", model, optimizer),
        lambda: pmt.load(tmp_path / "run", model, optimizer),
        lambda: pmt.save(tmp_path / "delta", model, optimizer, base=tmp_path / "run"),
        lambda: pmt.export(model, (ids.to(DEVICE),), tmp_path / "export"),
    ):
        for table in model:  # so that a delta has rows to read
            table.weight.data[3] += 1
        with torch.Stream(DEVICE) as stream, traffic() as work:
            action()
        assert work.streams == {stream.stream_id} != {0}

"""The logger `pmt.shards` tells when shards start, are lost, are replaced and close."""

import logging

import pytest

import pmt
from tests.ray_fixtures import in_process


def test_the_life_of_shards_is_logged(caplog, tmp_path, monkeypatch):
    def fail(shards):
        raise pmt.ShardError("shard 1 on node here is lost: its process has ended")

    caplog.set_level(logging.INFO, "pmt.shards")
    with in_process(2) as storage:
        model = pmt.Embedding(6, 4, storage=storage)
        pmt.save(tmp_path, model)
        monkeypatch.setattr(storage.session.links, "wait", fail)
        for _ in range(2):  # one loss is logged once
            with pytest.raises(pmt.ShardError):
                model.weight.full_tensor()
        pmt.load(tmp_path, model)
    storage.close()

    records = [record for record in caplog.records if record.name == "pmt.shards"]
    assert [record.levelname for record in records] == ["INFO", "WARNING", "INFO", "INFO", "INFO"]
    started, lost, replacing, restarted, closed = (record.getMessage() for record in records)
    assert started == "2 shards on Host() started: shard 0 on node here, shard 1 on node here"
    assert lost.startswith("shard 1 on node here is lost: its process has ended")
    assert replacing.startswith("replacing all 2 shards")
    assert (restarted, closed) == (started, "closed 2 shards")

"""`prefetch` reads a later lookup's rows, and never changes a result."""

import pytest
import torch
from torch import nn

import pmt
from pmt.store.cache.threads import Ahead
from pmt.store.log.log import Log
from tests.ray_fixtures import in_process

ROWS, CACHE = 2000, 20_000
IDS = torch.arange(1000, 1040)
SHAPES = {"a": (ROWS, 4), "b": (ROWS, 4)}


def jagged():
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor(["b", "a"], IDS, lengths=torch.tensor([5, 10, 20, 5]))


def of_torchrec(kind, config):
    import torchrec

    sizes = {"num_embeddings": ROWS, "embedding_dim": 4}
    tables = [getattr(torchrec, config)(name=n, feature_names=[n], **sizes) for n in SHAPES]
    return getattr(torchrec, kind)(tables=tables), [jagged()]


CALLS = {
    "rows": lambda: (nn.Embedding(ROWS, 4), [IDS.view(4, 10).int()]),
    "bags": lambda: (nn.EmbeddingBag(ROWS, 4), [IDS, torch.tensor([0, 9])]),
    "collection": lambda: (pmt.EmbeddingBagCollection(SHAPES), [IDS, torch.arange(5) * 10]),
    "jagged": lambda: (pmt.EmbeddingBagCollection(SHAPES), [jagged()]),
    "sequences": lambda: (pmt.EmbeddingCollection(SHAPES), [{"b": IDS, "a": IDS + 99}]),
    "torchrec's bags": lambda: of_torchrec("EmbeddingBagCollection", "EmbeddingBagConfig"),
    "torchrec's rows": lambda: of_torchrec("EmbeddingCollection", "EmbeddingConfig"),
}


def prefetch_and_wait(*args):
    pmt.prefetch(*args)
    Ahead(int, locks=True).wait(None)


def flat(result):
    if isinstance(result, dict):
        return torch.cat([flat(each).flatten() for each in result.values()])
    return result if isinstance(result, torch.Tensor) else result.values()


@pytest.mark.parametrize("shards", [0, 2])
@pytest.mark.parametrize("call", CALLS)
def test_the_lookup_has_nothing_left_to_read(tmp_path, monkeypatch, call, shards):
    (module, args), disk = CALLS[call](), pmt.Disk(tmp_path, cache=CACHE)
    expected = flat(module(*args)).detach()
    pmt.manage(module, in_process(shards, disk) if shards else disk)
    prefetch_and_wait(module, *args)
    monkeypatch.delattr(Log, "read")
    torch.testing.assert_close(flat(module(*args)), expected)
    assert sum(shard.misses for table in pmt.stats(module).values() for shard in table) >= 40


@pytest.mark.parametrize("cache", [CACHE, 300], ids=["loaded", "only read"])
def test_a_row_that_changes_meanwhile_is_read_again(tmp_path, cache):
    table = pmt.manage(nn.Embedding(ROWS, 4), pmt.Disk(tmp_path, lazy=True, cache=cache))
    prefetch_and_wait(table, IDS)
    expected = table.weight.data[IDS]
    table.weight.data[IDS[:5]] = expected[:5].fill_(7)
    pmt.evict(table, ids=IDS[5:9])
    expected[5:9] = 0
    assert torch.equal(table(input=IDS), expected)


def test_bad_ids_are_left_to_the_lookup(storage):
    table, both = pmt.Embedding(9, 4, storage=storage), pmt.EmbeddingBagCollection(SHAPES)
    before = table(torch.arange(9))
    for ids in (
        torch.tensor([-1, 3, 2**62]),
        torch.ones(2),
        IDS[:0],
        None,
        IDS.to("meta"),
        IDS.to_sparse(),
    ):
        pmt.prefetch(table, ids)
        pmt.prefetch(pmt.manage(both, storage), ids, torch.tensor([0, 99, -4]))
    pmt.prefetch(table, input=IDS)
    assert torch.equal(table(torch.arange(9)), before)


def test_only_embedding_modules_are_taken():
    pmt.prefetch(nn.Embedding(3, 2), IDS)
    with pytest.raises(TypeError, match="not a Sequential; call it for each"):
        pmt.prefetch(nn.Sequential(pmt.Embedding(3, 2)), IDS)
    with pytest.raises(TypeError, match="needs the ids"):
        pmt.prefetch(pmt.Embedding(3, 2))

"""A shard acts once for all trainers, or tells each why it cannot."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pmt.errors import ShardError
from pmt.store.sharded.voting import OutOfStep, Rounds


@pytest.fixture
def shard():
    lock = threading.Lock()
    rounds = Rounds(lock)

    def run(method, *args):
        with lock:
            return getattr(rounds, method)(*args)

    with ThreadPoolExecutor(3) as pool:
        yield lambda *call: pool.submit(run, *call)


def test_votes_are_counted_once_and_in_rank_order(shard):
    decided = []

    def decide(votes):
        decided.append(votes)
        return "".join(votes)

    waiting = [shard("vote", (0, rank, 3, "step"), "abc"[rank], decide) for rank in (2, 0, 1)]
    assert [each.result(20) for each in waiting] == ["abc"] * 3
    assert decided == [["a", "b", "c"]]


def test_a_trainer_at_a_barrier_fails_only_the_round_of_that_number(shard):
    shard("enter", (0, 1, 2, None)).result(20)
    assert isinstance(shard("vote", (0, 0, 2, "step"), 1, sum).exception(20), OutOfStep)
    shard("enter", (1, 1, 2, None)).result(20)  # a barrier to which the other came late
    waiting = [shard("vote", (2, rank, 2, "step"), 1, sum) for rank in range(2)]
    assert [each.result(20) for each in waiting] == [2, 2]


def test_nobody_waits_for_a_lost_trainer(shard):
    waiting = shard("vote", (0, 0, 2, "step"), 1, sum)
    shard("abort", "trainer 1 is lost")
    with pytest.raises(ShardError, match="trainer 1 is lost"):
        waiting.result(20)

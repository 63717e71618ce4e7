"""With one trainer, the methods that coordinate several do the obvious on every store."""

import pytest
import torch

from pmt.store.base import Spec


def test_every_store_acts_alone(storage):
    weight, gradient = (storage.create(Spec(6, 4, torch.float32)) for _ in range(2))
    assert storage.trainers == 1
    assert storage.run_once(lambda: 7, "count") == 7
    storage.barrier("wait")
    with pytest.raises(KeyError):
        storage.barrier("fail", KeyError())
    storage.share([weight])
    assert storage.average([weight, weight], [gradient, None]) == [gradient, None]
    storage.unshare(gradient)
    storage.restore([weight], lambda: weight.write(range(6), torch.ones(6, 4)))
    assert weight.read(range(6)).eq(1).all()

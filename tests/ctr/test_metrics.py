import numpy as np
import pytest

from pmt.ctr.metrics import Metrics


@pytest.mark.parametrize("decimals", [0, 7], ids=["ties", "distinct"])
def test_metrics_match_their_definitions(decimals):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, 3000).round(decimals)
    labels = (random.logistic(size=3000) < logits).astype(np.float32)
    metrics = Metrics()
    for part in np.split(np.arange(3000), 3):
        metrics.add(logits[part], labels[part])

    pairs = logits[labels == 1, None] - logits[labels == 0]
    p = 1 / (1 + np.exp(-logits))
    assert metrics.auc == pytest.approx((np.sign(pairs).mean() + 1) / 2, abs=1e-5)
    assert metrics.logloss == pytest.approx(-np.log(np.where(labels, p, 1 - p)).mean())


def test_metrics_that_do_not_exist_are_none():
    metrics = Metrics()
    assert metrics.auc is metrics.logloss is None
    metrics.add(np.array([1e4, -1e4]), np.ones(2))
    assert metrics.auc is None
    assert metrics.logloss == 5000

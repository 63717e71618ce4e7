"""One small training run, which tests repeat under other conditions."""

import json

from pmt.cli import main
from pmt.ctr.trainer import Trainer
from tests.ctr.logs import shop_rows

ROWS = shop_rows(1000)  # 800 to train on: 13 steps an epoch, the last of them short
OPTIONS = ["--dense", "Price, age", "--batch-size", "64", "--epochs", "2"]


def train(file, out, *options):
    return main(["train", file, "--out", str(out), *OPTIONS, "--checkpoint-every", "8", *options])


def metrics_of(out):
    """metrics.json, with the epochs' scores at the top level, where `approx` can compare them."""
    metrics = json.loads((out / "metrics.json").read_text())
    epochs = metrics.pop("epochs")
    return metrics | {
        f"{name} {e['epoch']}": e[name] for e in epochs for name in ("auc", "logloss")
    }


def before_step(monkeypatch, steps, action):
    """Call `action(trainer)` as training reaches each of `steps` in turn."""
    learn, pending = Trainer._learn, list(steps)

    def disturbed(trainer, *arguments):
        if pending[:1] == [trainer.step]:
            del pending[0]
            action(trainer)
        learn(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_learn", disturbed)

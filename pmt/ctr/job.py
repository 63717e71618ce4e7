"""What every trainer is given, and when in a run it saves, evicts and stops."""

from collections.abc import Sequence
from typing import NamedTuple

from pmt.ctr.options import Options
from pmt.ctr.reader import ClickLog
from pmt.files import Location

MIN_EVICTION_INTERVAL = 100  # steps

# Without --epochs, a small log is repeated:
ENOUGH_STEPS = 1500  # until it has had this many steps,
MAX_EPOCHS = 50  # or this many epochs,
PATIENCE = 50  # or this many steps have not improved on the best epoch.
UNCHECKED_STEPS = 30  # Without a holdout nothing would show overfitting, so it gets only these.


class Epoch(NamedTuple):
    """The scores on the holdout at the end of an epoch, by their names in metrics.json."""

    epoch: int  # from 1
    step: int
    auc: float | None
    logloss: float | None


def best_of(history: Sequence[Epoch]) -> Epoch:
    """The epoch with the lowest log loss, or without a holdout the last."""
    return min(reversed(history), key=lambda epoch: epoch.logloss or 0.0)


class Job(NamedTuple):
    options: Options
    log: ClickLog
    rows_train: int
    rows_holdout: int
    settings: dict[str, object]  # goes into each checkpoint, for --resume to compare
    on_terminal: bool  # whether the command's stderr is a terminal
    origin: Location | None = None  # the checkpoint of another run, from which step 0 starts

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows_train // self.options.batch_size)

    @property
    def epochs(self) -> int:
        """The most that the run takes."""
        if self.options.epochs:
            return self.options.epochs
        if not self.rows_holdout and self.settings["--init-from"]:
            return 1
        steps = ENOUGH_STEPS if self.rows_holdout else UNCHECKED_STEPS
        return min(MAX_EPOCHS, -(-steps // self.steps_per_epoch))

    def ends_at(self, step: int, history: Sequence[Epoch]) -> bool:
        if not history or history[-1].step != step:
            return False
        stale = history[-1].step - best_of(history).step >= PATIENCE
        return history[-1].epoch >= self.epochs or (stale and not self.options.epochs)

    def saves_after(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0 or step % self.options.checkpoint_every == 0

    def evicts_after(self, step: int) -> bool:
        """Whether to evict. That changes the result, so it must not depend on when a run stopped.

        So the save on Ctrl-C does not evict.
        """
        if self.options.max_rows is None or not self.log.schema.categorical:
            return False
        # An eviction visits every row, so a larger table has them less often.
        interval = max(MIN_EVICTION_INTERVAL, self.options.max_rows // self.options.batch_size)
        return step % interval == 0 or self.saves_after(step)

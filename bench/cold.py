"""The first step of a process that has no compiled kernels, now and at an earlier commit.

python -m bench.cold

`PMT_BEFORE` may name a checkout to compare with. By default it is release 0.1.0, from git.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RELEASE = "1ac542b"

_PROGRAM = """
import os, time, torch, pmt

model = pmt.EmbeddingBagCollection({f"t{n}": (1000, 64) for n in range(26)})
optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.01)
ids, offsets = torch.randint(1000, (26 * 256,)), torch.arange(26 * 256 + 1)
started, before = time.perf_counter(), os.times()
model(ids, offsets).sum().backward()
optimizer.step()
seconds, own = time.perf_counter() - started, sum(os.times()[:2]) - sum(before[:2])
time.sleep(1)  # a child's time counts once it has ended
print(seconds, own, sum(os.times()[2:4]) - sum(before[2:4]))
"""


class FirstStep(NamedTuple):
    seconds: float
    own_cpu: float
    child_cpu: float


def first_step(checkout: Path) -> FirstStep:
    path = os.pathsep.join([str(checkout), str(checkout / "kernels")])
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": path, "NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", _PROGRAM]
        output = subprocess.check_output(command, env=environment, cwd=checkout)
    return FirstStep(*map(float, output.split()))


def first_step_before() -> FirstStep:
    if checkout := os.environ.get("PMT_BEFORE"):
        return first_step(Path(checkout).resolve())
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "pmt", "kernels"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return first_step(Path(folder))


def compare() -> tuple[float, float]:
    """The seconds of the first step now, and before."""
    return first_step(ROOT).seconds, first_step_before().seconds


def main() -> None:
    now, before = first_step(ROOT), first_step_before()
    for name, (seconds, own, child) in ("before", before), ("now", now):
        print(f"{name:6} {seconds:5.1f} s; CPU time {own:.1f} s, and {child:.1f} s in a child")
    print(f"{now.seconds / before.seconds:.2f}x")


if __name__ == "__main__":
    main()

"""`pmt demo`: the whole path, from a click log to a served export."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import pmt
from pmt.ctr import terminal
from pmt.ctr.folder import RunFolder
from pmt.ctr.model import DLRM
from pmt.ctr.options import Options
from pmt.ctr.predict import batches_to_score
from pmt.ctr.reader import ClickLog
from pmt.ctr.synthetic import write_synthetic_log
from pmt.ctr.train import train

ROWS = 60_000
TOLERANCE = 1e-5


def demo(out: Path | None) -> None:
    if out is None:
        with tempfile.TemporaryDirectory() as temporary:
            demo(Path(temporary))
        print("The files were temporary. To keep them, pass --out DIR.")
        return
    if out.exists() and any(out.iterdir()):
        raise pmt.Error(f"{out} is not empty; choose another --out, or delete it")
    out.mkdir(parents=True, exist_ok=True)

    file = out / "synthetic.tsv"
    print(f"1. Making a synthetic click log in Criteo's layout, {ROWS:,} rows.", flush=True)
    write_synthetic_log(file, ROWS)

    print("2. Training a DLRM on two Ray shards, with checkpoints and an export.\n", flush=True)
    live: list[np.ndarray] = []

    @torch.no_grad()
    def score_live(model: DLRM) -> None:
        batches = batches_to_score(ClickLog.discover([str(file)]))
        live[:] = (model(*batch.inputs()).sigmoid().numpy() for batch in batches)

    result = train(Options([str(file)], out, shards=2, checkpoint_every=100), score_live)
    terminal.show(result.summary)

    print("\n3. Serving the export in a fresh process.", flush=True)
    command = [sys.executable, "-m", "pmt", "predict", str(RunFolder(out).export), str(file)]
    server = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if server.returncode:
        raise pmt.Error("the export could not be served")
    served = np.array(server.stdout.split(), np.float32)
    distance = np.abs(served - np.concatenate(live)).max()
    count = f"{len(served):,}"
    print(f"Its {count} predictions differ from the live model's by at most {distance:.1e}.")
    if not distance <= TOLERANCE:
        raise pmt.Error(f"the export should match the live model within {TOLERANCE}")

"""The AUC of `pmt train` with only the label named, against logistic regression and LightGBM.

Run as `python -m bench.quality FILE:LABEL...`, on CSV files with a header and labels that are 0 and
1, or yes and no. All train on the first 80% of the rows and are scored on the rest.
"""

import argparse
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pmt.ctr import terminal
from pmt.ctr.options import Options
from pmt.ctr.schema import plain_name
from pmt.ctr.train import train


def peers(file: str, label: str, ids: list[str], ignore: list[str]) -> list[float]:
    """The AUCs of both, with their default settings, given the columns as a person would."""
    table = pd.read_csv(file, skipinitialspace=True).drop(columns=ignore, errors="ignore")
    labels = table.pop(label).astype(str).str.lower().isin(["1", "yes"]).to_numpy()
    split = int(len(table) * (1 - Options.holdout))
    numbers = [name for name in table.select_dtypes("number") if name not in ids]
    linear, trees = [], table[numbers].copy()
    if numbers:
        scaler = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        linear.append(sparse.csr_matrix(scaler.fit(trees[:split]).transform(trees)))
    for name in table.columns.difference(numbers):
        cells = table[name].fillna("").astype(str)
        counter = CountVectorizer(analyzer=lambda cell: cell.split("|")).fit(cells[:split])
        linear.append(counter.transform(cells))
        if cells.str.contains("|", regex=False).any():
            trees[[f"{name}_{n}" for n in range(linear[-1].shape[1])]] = linear[-1].toarray()
        else:
            trees[name] = cells.astype("category")
    scores = []
    for model, inputs in (
        (LogisticRegression(max_iter=1000), sparse.hstack(linear, "csr", np.float64)),
        (lightgbm.LGBMClassifier(verbose=-1, n_jobs=1), trees),
    ):
        model.fit(inputs[:split], labels[:split])
        scores.append(roc_auc_score(labels[split:], model.predict_proba(inputs[split:])[:, 1]))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", metavar="FILE:LABEL")
    parser.add_argument("--ids", nargs="*", default=[], help="integers that the peers one-hot")
    parser.add_argument("--ignore", nargs="*", default=[], help="columns that the peers leave out")
    parser.add_argument("--seeds", type=int, default=1, help="pmt's AUC is the mean of so many")
    arguments = parser.parse_args()
    lines = []
    for file, _, label in (log.rpartition(":") for log in arguments.logs):
        theirs, ours = peers(file, label, arguments.ids, arguments.ignore), []
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                outcome = train(Options([file], Path(folder), plain_name(label), seed=seed))
            ours.append(outcome.scores["auc"] or np.nan)
        aucs = [f"{auc:.4f}" for auc in (*theirs, np.mean(ours))]
        lines.append([Path(file).name, *aucs, f"{np.mean(ours) - max(theirs):+.4f}"])
    terminal.show_table(["file", "logistic regression", "LightGBM", "pmt", "difference"], lines)


if __name__ == "__main__":
    main()

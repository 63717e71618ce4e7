"""A DLRM (Naumov et al., 2019) over hashed ids."""

import re

import torch
from torch import Tensor, nn

import pmt
from pmt.ctr.reader.ids import ID_BITS
from pmt.ctr.schema import Schema

Storage = pmt.Host | pmt.Disk | pmt.Sharded

HIDDEN = 64
INITIAL_STD = 0.01  # an id that was never trained should barely affect a prediction
DENSE_LR_SCALE = 0.2  # Adagrad's first steps move every weight by about lr, too far for a layer


class DLRM(nn.Module):
    """Gives a logit for each row. `storage` must be lazy: each table has a row for every hash."""

    pairs: Tensor

    def __init__(self, schema: Schema, dim: int, storage: Storage) -> None:
        super().__init__()
        self.dim = dim
        names = table_names(schema)
        shapes = dict.fromkeys(names, (2**ID_BITS, dim))
        self.tables = pmt.EmbeddingBagCollection(shapes, mode="mean", storage=storage)
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=INITIAL_STD)
        self.bottom = _mlp(schema.dense_width, dim) if schema.dense else None

        vectors = len(names) + bool(schema.dense)
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", first * vectors + second, persistent=False)
        self.top = _mlp(vectors * dim + len(self.pairs), 1)

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        features = self.tables(ids, offsets)
        if self.bottom is not None:
            features = torch.cat([features, self.bottom(dense.sign() * dense.abs().log1p())], dim=1)
        vectors = features.unflatten(1, (-1, self.dim))
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([features, products], dim=1)).squeeze(1)

    def optimizer(self, lr: float, admit_after: int = 1) -> torch.optim.Optimizer:
        layers = [p for name, p in self.named_parameters() if not name.startswith("tables.")]
        groups: list[dict[str, object]] = [
            {"params": list(self.tables.parameters()), "admit_after": admit_after},
            {"params": layers, "lr": lr * DENSE_LR_SCALE},
        ]
        return pmt.optim.RowWiseAdagrad(groups, lr=lr)


class Probabilities(nn.Module):
    """What an export serves."""

    def __init__(self, model: DLRM) -> None:
        super().__init__()
        self.model = model

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.model(dense, ids, offsets).sigmoid()


def table_names(schema: Schema) -> list[str]:
    # The number makes each name unique, and unlike any attribute of a module.
    return [f"{n}_{re.sub(r'[^a-z0-9]', '_', c)}" for n, c in enumerate(schema.categorical)]


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))

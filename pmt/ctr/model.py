"""A DLRM (Naumov et al., 2019) over hashed ids."""

import re

import torch
from torch import Tensor, nn

import pmt
from pmt.ctr.reader.ids import ID_BITS
from pmt.ctr.scaling import Scaling
from pmt.ctr.schema import Schema

Storage = pmt.Host | pmt.Disk | pmt.Sharded

HIDDEN = 64
INITIAL_STD = 0.01  # an id that was never trained should barely affect a prediction
DENSE_LR_SCALE = 0.2  # Adagrad's first steps move every weight by about lr, too far for a layer
DEEP_GAIN = 4.0  # the layers see rows this much larger, so interactions start to count early

# Adagrad's usual epsilon gives a value seen once as large a step as a common one, and so it learns
# noise. With these, the first steps are in proportion to the gradient.
ROW_EPSILON = 5.0  # over the batch size, as one row's gradient is
LAYER_EPSILON = 0.0024  # for each feature, and over the root of the batch size, as the noise is


class DLRM(nn.Module):
    """Gives a logit for each row. `storage` must be lazy: each table has a row for every hash.

    The wide part is a logistic regression on the scaled dense values and on the first element of
    each table's rows, so it needs no tables of its own.
    """

    pairs: Tensor

    def __init__(self, schema: Schema, dim: int, storage: Storage) -> None:
        super().__init__()
        self.dim, self.version = dim, schema.version
        self.gain = DEEP_GAIN if self.version > 1 else 1.0
        names = table_names(schema)
        shapes = dict.fromkeys(names, (2**ID_BITS, dim))
        self.tables = nn.Module()
        if names:
            self.tables = pmt.EmbeddingBagCollection(shapes, mode="mean", storage=storage)
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=INITIAL_STD / self.gain)
        self.categorical = len(names) - len(schema.added)

        self.scaling = Scaling(schema) if schema.dense and self.version > 1 else None
        width = self.scaling.width if self.scaling else schema.dense_width
        self.bottom = _mlp(width, dim) if schema.dense else None
        self.wide = _silent(width, 1) if self.scaling else None

        self.vectors = vectors = self.categorical + bool(schema.dense)
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", first * vectors + second, persistent=False)
        self.top = _mlp(vectors * dim + len(self.pairs), 1)
        # A column that a later run added has weights of its own, so the others keep their shapes.
        self.added = nn.ModuleList(_silent(dim + vectors, HIDDEN) for _ in schema.added)

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        rows = self.tables(ids, offsets) if self.categorical or self.added else dense[:, :0]
        deep = rows * self.gain
        features = deep[:, : self.categorical * self.dim] if self.added else deep
        if self.bottom is not None:
            dense = self.scaling(dense) if self.scaling else dense.sign() * dense.abs().log1p()
            features = torch.cat([features, self.bottom(dense)], dim=1)
        vectors = features.unflatten(1, (-1, self.dim))
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        hidden = self.top[0](torch.cat([features, products], dim=1))
        for number, layer in enumerate(self.added, self.categorical):
            row = deep[:, number * self.dim : (number + 1) * self.dim]
            hidden = hidden + layer(torch.cat([row, (vectors * row[:, None]).sum(2)], dim=1))
        logits = self.top[2](self.top[1](hidden)).squeeze(1)
        if self.version > 1:
            logits = logits + rows[:, :: self.dim].sum(1)
        return logits if self.wide is None else logits + self.wide(dense).squeeze(1)

    def optimizer(self, lr: float, admit_after: int, batch_size: int) -> torch.optim.Optimizer:
        layers = [p for name, p in self.named_parameters() if not name.startswith("tables.")]
        groups: list[dict[str, object]] = [
            {"params": list(self.tables.parameters()), "admit_after": admit_after},
            {"params": layers, "lr": lr * DENSE_LR_SCALE},
        ]
        if self.version > 1:
            groups[0]["eps"] = ROW_EPSILON / batch_size
            groups[1]["eps"] = LAYER_EPSILON * self.vectors / batch_size**0.5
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


def _silent(inputs: int, outputs: int) -> nn.Linear:
    """A layer that adds nothing until it is trained."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))

"""A small transformer in the style of SASRec, which recommends the next item of a history.

It shows a table with a padding row that serves as both input and output, gradient clipping, and
retrieval with `pmt.topk`. The model is plain PyTorch: `pmt.manage` moves its item table.

    python examples/sequence_model.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pmt

ROWS, DIM, LENGTH, PADDING = 2**40, 32, 12, 0
CATALOGUE = pmt.hash_ids([f"item-{n}" for n in range(500)], ROWS - 1) + 1  # no id is PADDING


def make_histories(users: int) -> tuple[Tensor, Tensor]:
    """Made-up histories, padded at the end, and the item that follows each position.

    A user moves through the catalogue by one to three items at a time.
    """
    moves = torch.randint(1, 4, (users, LENGTH + 1))
    start = torch.randint(len(CATALOGUE), (users, 1))
    items = CATALOGUE[(start + moves.cumsum(1)) % len(CATALOGUE)]
    padded = torch.arange(LENGTH) >= torch.randint(2, LENGTH + 1, (users, 1))
    return items[:, :-1].masked_fill(padded, PADDING), items[:, 1:].masked_fill(padded, PADDING)


class SequenceModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # On the meta device the table takes no memory before it is managed.
        self.items = nn.Embedding(ROWS, DIM, padding_idx=PADDING, device="meta")
        self.positions = nn.Parameter(torch.zeros(LENGTH, DIM))
        self.layer = nn.TransformerEncoderLayer(DIM, 2, 4 * DIM, dropout=0.0, batch_first=True)

    def forward(self, history: Tensor) -> Tensor:
        """A query for each position. None attends to later ones, and so none to the padding."""
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.layer(self.items(history) + self.positions, causal, is_causal=True)


def sampled_softmax_loss(model: SequenceModel, history: Tensor, following: Tensor) -> Tensor:
    """Each position must tell its next item from 100 random ones."""
    real = history != PADDING
    queries = model(history)[real]
    positive = (queries * model.items(following[real])).sum(1, keepdim=True)
    negatives = queries @ model.items(CATALOGUE[torch.randint(len(CATALOGUE), (100,))]).T
    return -F.log_softmax(torch.cat([positive, negatives], 1), 1)[:, 0].mean()


@torch.no_grad()
def recall(model: SequenceModel, history: Tensor, following: Tensor, k: int) -> float:
    """How often the item after a history is among the best `k` of all that have been trained."""
    last = torch.arange(len(history)), (history != PADDING).sum(1) - 1
    _, ids = pmt.topk(model.items.weight, model(history)[last], k)
    return (ids == following[last][:, None]).any(1).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    model = SequenceModel()
    pmt.manage(model, pmt.Host(lazy=True))
    with torch.no_grad():
        model.items.weight.normal_(std=0.1)
        model.items.weight[PADDING] = 0
    optimizer = pmt.optim.LazyAdam(model.parameters(), lr=0.01)

    for step in range(1, 151):
        loss = sampled_softmax_loss(model, *make_histories(64))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    model.eval()
    print(f"recall at 10: {recall(model, *make_histories(1000), k=10):.3f} (guessing gives 0.02)")
    print(f"rows in memory: {len(pmt.held_ids(model.items.weight))}")


if __name__ == "__main__":
    main()

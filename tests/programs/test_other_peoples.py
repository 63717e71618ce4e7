"""Programs that others wrote train, save and resume with one line added, and give the same losses.

Each is a function of `prepare`, which is `pmt.manage` or does nothing. None contacts anybody.
"""

import importlib
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def hugging_face(prepare, folder, vocabulary=500, steps=6):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    tokens = torch.randint(vocabulary, (64, 16), generator=torch.Generator().manual_seed(0))
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(vocab_size=vocabulary, n_embd=32, n_layer=1, n_head=2, **ends)
    options = {"max_steps": steps, "save_steps": steps // 2, "logging_steps": 1, "use_cpu": True}
    losses = []
    for checkpoint in (None, f"{folder}/checkpoint-{steps // 2}"):
        torch.manual_seed(bool(checkpoint))
        model = prepare(GPT2LMHeadModel(config))
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = Trainer(model, TrainingArguments(folder, **options), train_dataset=data)
        trainer.train(resume_from_checkpoint=checkpoint)
        losses += [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert model.lm_head.weight is model.transformer.wte.weight
    model.save_pretrained(folder / "final")
    reloaded = GPT2LMHeadModel.from_pretrained(folder / "final")
    return [*losses, reloaded(tokens, labels=tokens).loss.item()], model.lm_head.weight


def lightning(prepare, folder, rows=200, steps=4):
    import lightning as L

    losses = []

    class Factorisation(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.users, self.items = nn.Embedding(rows, 16), nn.Embedding(rows, 16)

        def training_step(self, batch):
            scores = (self.users(batch[:, 0]) * self.items(batch[:, 1])).sum(1)
            loss = F.binary_cross_entropy_with_logits(scores, (batch.sum(1) % 2).float())
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    pairs = torch.randint(rows, (steps * 256, 2), generator=torch.Generator().manual_seed(0))
    for epochs, checkpoint in ((1, None), (2, folder / "last.ckpt")):
        torch.manual_seed(epochs)
        model = prepare(Factorisation())
        options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, gradient_clip_val=0.05, **options)
        trainer.fit(model, torch.utils.data.DataLoader(pairs, 256), ckpt_path=checkpoint)
        trainer.save_checkpoint(folder / "last.ckpt")
    return losses, model.users.weight


def deep_fm(prepare, folder, rows=100, features=4, steps=4):
    with mock.patch.object(threading, "Thread"):  # which would ask PyPI for its latest version
        deepctr = importlib.import_module("deepctr_torch")
    columns = [deepctr.inputs.SparseFeat(f"c{number}", rows, 16) for number in range(features)]
    ids = np.random.default_rng(0).integers(rows, size=(features, steps * 256))
    data, labels = {column.name: own for column, own in zip(columns, ids, strict=True)}, ids[0] % 2
    losses = []
    for resumed in (False, True):
        model = prepare(deepctr.models.DeepFM(columns, columns, seed=resumed))
        model.compile("adam", "binary_crossentropy")
        if resumed:
            for target, state in zip((model, model.optim), torch.load(folder / "run"), strict=True):
                target.load_state_dict(state)
        losses += model.fit(data, labels, epochs=2, verbose=0).history["loss"]
        torch.save([model.state_dict(), model.optim.state_dict()], folder / "run")
    return losses, model.embedding_dict["c0"].weight


@pytest.mark.parametrize("program", [hugging_face, lightning, deep_fm])
def test_one_added_line_changes_no_loss(program, tmp_path_factory):
    expected, plain = program(lambda model: model, tmp_path_factory.mktemp("plain"))
    losses, weight = program(pmt.manage, tmp_path_factory.mktemp("managed"))
    assert isinstance(weight, pmt.ManagedTensor) and len(losses) >= 4
    assert losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(weight.full_tensor(), plain, rtol=1e-3, atol=1e-4)

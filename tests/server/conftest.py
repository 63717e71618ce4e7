import contextlib
from types import SimpleNamespace

import pytest
import torch

import pmt
from pmt.server import create_app
from tests.server.harness import IDS, PRICES, Model, running


@pytest.fixture(scope="session")
def chain(tmp_path_factory):
    """The full export 8 and the deltas 9 and 10, with the live model's results for each."""
    folder, model, results = tmp_path_factory.mktemp("chain"), Model(), {}
    for number in 8, 9, 10:
        with torch.no_grad():
            model.items.weight[torch.tensor([number - 7])] = torch.full((1, 4), float(number))
            model.top.bias += 1
            results[str(number)] = model(IDS, PRICES)
        base = folder / str(number - 1) if number > 8 else None
        pmt.export(model, (IDS, PRICES), folder / str(number), base=base, check=False)
    return SimpleNamespace(folder=folder, results=results)


@pytest.fixture(scope="module")
def client(chain):
    with create_app(chain.folder, max_bytes=100_000, max_values=1000) as app, running(app) as each:
        yield each


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(path, **options):
            app = stack.enter_context(create_app(path, poll=0.01, **options))
            return stack.enter_context(running(app))

        yield start

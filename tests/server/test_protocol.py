"""NVIDIA's client works against the server, with every datatype, as JSON and as binary data."""

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from torch import nn
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import pmt
from tests.server.harness import IDS, INFER, PRICES, message, scores, tensor


def connect(client):
    return triton.InferenceServerClient(f"127.0.0.1:{client.port}")


def inputs(binary, **arrays):
    made = []
    for name, array in arrays.items():
        made.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        made[-1].set_data_from_numpy(array, binary_data=binary)
    return made


def test_health_and_metadata(client):
    with connect(client) as nvidia:
        assert nvidia.is_server_live() and nvidia.is_server_ready()
        assert nvidia.is_model_ready("model") and nvidia.is_model_ready("model", "10")
        assert not nvidia.is_model_ready("other") and not nvidia.is_model_ready("model", "9")
        server = {"name": "pmt", "version": pmt.__version__, "extensions": ["binary_tensor_data"]}
        assert nvidia.get_server_metadata() == server
        assert nvidia.get_model_metadata("model") == {
            "name": "model",
            "versions": ["10"],
            "platform": "pmt_export",
            "inputs": [
                {"name": "ids", "datatype": "INT64", "shape": [-1, -1]},
                {"name": "prices", "datatype": "FP32", "shape": [-1]},
            ],
            "outputs": [
                {"name": "score", "datatype": "FP32", "shape": [-1]},
                {"name": "vectors", "datatype": "FP32", "shape": [-1, 4]},
            ],
        }
        with pytest.raises(InferenceServerException, match="the model is 'model', not 'other'"):
            nvidia.get_model_metadata("other")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [False, True])
def test_inference_gives_the_live_models_results(client, chain, binary, compression):
    given = inputs(binary, prices=PRICES.numpy()) + inputs(True, ids=IDS.int().numpy())
    wanted = [triton.InferRequestedOutput("vectors", binary), triton.InferRequestedOutput("score")]
    with connect(client) as nvidia:
        options = {"request_id": "a", "request_compression_algorithm": compression}
        result = nvidia.infer("model", given, "10", wanted, **options)
    for name, expected in chain.results["10"].items():
        torch.testing.assert_close(torch.tensor(result.as_numpy(name)), expected)
    reply = result.get_response()
    assert (reply["model_name"], reply["model_version"], reply["id"]) == ("model", "10", "a")
    assert reply["parameters"] == {"checksum": pmt.serving.checksum(chain.folder / "10")}
    assert ["data" in each for each in reply["outputs"]] == [not binary, False]


@pytest.mark.parametrize("binary", [False, True])
def test_empty_bags(client, binary):
    with connect(client) as nvidia:
        empty = inputs(binary, ids=np.zeros((0, 3), np.int64), prices=np.zeros(0, np.float32))
        assert nvidia.infer("model", empty).as_numpy("vectors").shape == (0, 4)


def test_the_client_gets_the_cause_of_a_refusal(client):
    given = inputs(True, ids=IDS.numpy() + 1, prices=PRICES.numpy())
    with connect(client) as nvidia, pytest.raises(InferenceServerException, match="out of range"):
        nvidia.infer("model", given)


def test_data_may_be_flat_and_outputs_may_be_left_out(client, chain):
    flat = tensor("ids", "INT64", [2, 3], IDS.flatten().tolist())
    _, reply = client.ask(INFER, message(flat, outputs=[{"name": "score"}]))
    torch.testing.assert_close(scores(reply), chain.results["10"]["score"])
    assert len(reply["outputs"]) == 1


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = pmt.Embedding(10, 2)

    def forward(self, ids, values):
        rows = self.table(ids)
        extras = {"brain": rows.bfloat16(), "excluded": rows[0, 0] - torch.inf}
        return {name: each.clone().T for name, each in values.items()} | extras


def test_every_datatype_keeps_its_extreme_values(serve, tmp_path):
    arrays = {"bool": np.array([[True, False], [False, False]])}
    for name in [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]:
        arrays[name] = np.array([[np.iinfo(name).min, np.iinfo(name).max], [1, 2]], name)
    for name in "float16", "float32", "float64":
        arrays[name] = np.array([[np.finfo(name).min, np.finfo(name).tiny], [0.1, 2]], name)
    model, ids = Echo(), torch.tensor([1, 2])
    values = {name: torch.from_numpy(each) for name, each in arrays.items()}
    pmt.export(model, (ids, values), tmp_path / "export", check=False)
    client = serve(tmp_path / "export")
    with connect(client) as nvidia:
        for binary in False, True:
            named = {f"values.{name}": each for name, each in arrays.items()}
            wanted = [triton.InferRequestedOutput(name, binary) for name in [*arrays, "excluded"]]
            wanted.append(triton.InferRequestedOutput("brain"))
            result = nvidia.infer("model", inputs(binary, ids=ids.numpy(), **named), "", wanted)
            for name, array in arrays.items():
                np.testing.assert_array_equal(result.as_numpy(name), array.T, strict=True)
            assert result.as_numpy("excluded") == -np.inf
            brain = torch.tensor(result.as_numpy("brain").astype(np.float32))
            assert torch.equal(brain, model.table(ids).bfloat16().float())

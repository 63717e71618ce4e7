"""The trainers' messages carry data and errors, and nothing else."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

import pmt
from pmt.store.init import Init
from pmt.store.sharded.group import messages


def sent(value):
    return messages.decode(messages.encode(value))


def test_values_keep_their_types():
    values = [None, True, 2**70, "é", {1: (2, [3.5])}, {4}, Counter([5]), range(1, 9, 2)]
    values += [Init("normal", 0.0, 1.0, 2**62), torch.bfloat16, [], ()]
    assert [(v, type(v)) for v in sent(values)] == [(v, type(v)) for v in values]


def test_tensors_keep_their_values_and_ties():
    tensors = [torch.tensor(True), torch.randn(3, 2).T, torch.empty(0, 4), torch.ones(3).bfloat16()]
    first, second = sent((tensors, tensors[::-1]))
    torch.testing.assert_close(first, tensors, rtol=0, atol=0)
    assert first[0] is second[-1]


@pytest.mark.parametrize(
    "error",
    [
        pmt.ShardError("lost"),
        KeyError("id"),
        ValueError(torch.ones(1)),
        FileNotFoundError(2, "No such file", "name"),
        subprocess.CalledProcessError(1, ["ls"]),
        torch.OutOfMemoryError("full"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_keep_their_class_and_text(error):
    copy = sent(error)
    assert (type(copy), str(copy)) == (type(error), str(error))


def test_an_error_of_a_class_that_is_not_loaded_imports_nothing():
    message = messages.encode(type("Odd", (KeyError,), {"__module__": "thia"})("id"))
    message = torch.tensor(list(message.numpy().tobytes().replace(b"thia", b"this"))).byte()
    copy = messages.decode(message)
    assert type(copy) is KeyError and "Odd" in str(copy)
    assert "this" not in sys.modules


def test_other_types_and_other_bytes_are_refused():
    with pytest.raises(TypeError, match="function cannot be sent"):
        messages.encode([sent])
    with pytest.raises(pmt.Error, match="cannot read another trainer's message"):
        messages.decode(messages.encode([1, 2])[:-1])

"""`hash_ids` gives the documented id, whatever holds the values."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import pmt

TEXTS = ["a", "", " a", "A", "007", "Genève", "Gene\u0300ve", "😀", "a\0b", "x" * 1000]
SIGNED = [0, 7, -7, 10, -10, 99, 10**18, 2**63 - 1, -(2**63)]
UNSIGNED = [0, 2**63, 10**19, 2**64 - 1]


def expected(values, rows=2**40):
    if isinstance(values, list):
        return [expected(value, rows) for value in values]
    h = 0xCBF29CE484222325
    for byte in str(values).encode():
        h = (h ^ byte) * 0x100000001B3 % 2**64
    return (h ^ h >> 40) % rows


def test_a_known_id():
    assert pmt.hash_ids(["a"], 2**40).tolist() == [0x4C86AE8F50]


@pytest.mark.parametrize("rows", [1, 2, 1000, 2**40, 2**40 + 1, 2**63 - 1, 2**63, np.int32(7)])
def test_any_number_of_rows(rows):
    for values in np.array(TEXTS), np.array(SIGNED):
        assert pmt.hash_ids(values, rows).tolist() == expected(values.tolist(), int(rows))


@pytest.mark.parametrize(
    "values, convert",
    [
        ([*TEXTS, *SIGNED, *UNSIGNED, "a\0", np.int8(-3)], list),
        ([-1, 2**63], tuple),
        ([["a", 1], ["b", 2]], list),
        ([[], []], list),
        ("a", str),
        (7, np.int64),
        (7, torch.tensor),
        (TEXTS, lambda v: np.array(v, object)),
        (TEXTS, lambda v: np.array(v, np.dtypes.StringDType())),
        (SIGNED, lambda v: np.array(v, ">i8")),
        ([-128, 127], lambda v: np.array(v, np.int8)),
        (UNSIGNED, lambda v: np.array(v, np.uint64)),
        (UNSIGNED, lambda v: torch.tensor(v, dtype=torch.uint64)),
        ([[1, 2, 3], [4, 5, 6]], lambda v: torch.tensor(v).T.contiguous().T),
        (TEXTS, lambda v: pa.array([None, *v, "x"])[1:-1]),
        (TEXTS, lambda v: pa.array(["x", *v], pa.large_string())[1:]),
        (TEXTS, lambda v: pa.array(v, pa.string_view())),
        (TEXTS * 2, lambda v: pa.array(v).dictionary_encode()),
        (TEXTS, lambda v: pa.chunked_array([v[:3], [], v[3:]], pa.string())),
        (["", ""], pa.array),
        ([], lambda v: pa.chunked_array(v, pa.string())),
        (SIGNED, pa.array),
        (UNSIGNED, lambda v: pa.array(v, pa.uint64())),
        ([["a", "b"], ["c", "d"]], pa.array),
    ],
)
def test_any_container_and_shape(values, convert):
    ids = pmt.hash_ids(convert(values), 2**40)
    assert ids.dtype == torch.int64
    assert ids.tolist() == expected(values)


@pytest.mark.parametrize(
    "values",
    [
        [1, 2.0],
        ["a", float("nan")],
        [True],
        [b"a"],
        [[1], [2, 3]],
        np.ones(2),
        np.array([b"a"]),
        torch.ones(2, requires_grad=True),
        torch.ones(2, dtype=torch.bool),
        pa.array([1.0]),
    ],
)
def test_other_types_are_refused(values):
    with pytest.raises(TypeError, match="strings and integers"):
        pmt.hash_ids(values, 10)


@pytest.mark.parametrize(
    "values",
    [
        ["a", None],
        np.ma.array([1, 2], mask=[0, 1]),
        pa.array(["a", None]),
        pa.chunked_array([[1], [None]], pa.int64()),
        pa.array(["a", None]).dictionary_encode(null_encoding="encode"),
        pa.array([["a", None]]),
    ],
)
def test_nulls_are_refused(values):
    with pytest.raises(ValueError, match="null"):
        pmt.hash_ids(values, 10)


@pytest.mark.parametrize("value, rows", [(2**64, 1), (-(2**63) - 1, 1), (1, 0), (1, 2**63 + 1)])
def test_numbers_out_of_range_are_refused(value, rows):
    with pytest.raises(ValueError, match=r"64 bits|rows must"):
        pmt.hash_ids([value], rows)


def test_a_compiled_function_hashes_outside_its_graph():
    compiled = torch.compile(lambda values: pmt.hash_ids(values, 2**40) + 0, backend="eager")
    assert compiled(torch.tensor(SIGNED)).tolist() == expected(SIGNED)
    assert compiled(TEXTS).tolist() == expected(TEXTS)

"""Ids from text."""

from __future__ import annotations

import numpy as np

from pmt_kernels.compiler import kernel


@kernel
def hash_texts(text: np.ndarray, offsets: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """64-bit FNV-1a, xor-folded to `bits`, of the n spans `text[offsets[i]:offsets[i + 1]]`.

    Gives the int64 hashes of the spans that are not empty, and n flags that are 1 for those spans.
    """
    ids, present = np.empty(len(offsets) - 1, np.int64), np.empty(len(offsets) - 1, np.int32)
    count = 0
    for i in range(len(present)):
        h = np.uint64(0xCBF29CE484222325)
        for byte in text[offsets[i] : offsets[i + 1]]:
            h = (h ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        ids[count] = (h ^ h >> np.uint64(bits)) & np.uint64((1 << bits) - 1)
        present[i] = offsets[i + 1] > offsets[i]
        count += present[i]
    return ids[:count], present

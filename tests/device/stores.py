"""Stores for a model on the stand-in device. Importing this module adds that device to torch."""

import functools

import torch

import pmt
from pmt.store.local import reference
from pmt.store.local.memory import Heap
from pmt.store.local.store import LocalStore
from tests.device.standin import DEVICE
from tests.helpers import Interpreted
from tests.ray_fixtures import in_process


class OnDevice(LocalStore):
    """Keeps its rows on the stand-in, as `Uvm` does on a GPU."""

    device = DEVICE
    exposes_rows = False

    def _allocate(self, size):
        return Heap(functools.partial(torch.empty, dtype=torch.uint8, device=DEVICE), size)

    def backend(self, format):
        return reference


class GpuOnStandIn(pmt.Gpu):
    """All of `Gpu`, with its rows on the stand-in and its kernels in Triton's interpreter."""

    def _open(self, device):
        return DEVICE

    def backend(self, format):
        return Interpreted


STORAGES = {
    "host": lambda path: pmt.Host(),
    "lazy": lambda path: pmt.Host(lazy=True),
    "disk": lambda path: pmt.Disk(path),
    "device": lambda path: OnDevice(),
    "shards": lambda path: in_process(3),
    "shards-on-device": lambda path: in_process(2, on=OnDevice()),
}

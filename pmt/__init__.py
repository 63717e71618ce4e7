"""Embedding tables of any size, held anywhere, as ordinary PyTorch parameters."""

import logging
import os
import sys

if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
    raise ImportError(
        "pmt does not run on Windows or any other system without fork and POSIX file locks. "
        "Use Linux: x86-64 Linux is the only system on which pmt has been run"
    )

from pmt import checkpoint, files, interop, optim, serving
from pmt.checkpoint import load, save
from pmt.errors import CheckpointError, Error, ShardError
from pmt.exporter import check_export, export
from pmt.hashing import hash_ids
from pmt.nn.collection import EmbeddingBagCollection
from pmt.nn.embedding import Embedding, EmbeddingBag
from pmt.nn.manage import manage, unmanage
from pmt.nn.parallel import DistributedDataParallel
from pmt.nn.prefetch import prefetch
from pmt.nn.sequences import EmbeddingCollection
from pmt.optim.eviction import evict
from pmt.serving import load_exported
from pmt.store.disk import Disk
from pmt.store.gpu.store import Gpu
from pmt.store.host import Host
from pmt.store.sharded import Sharded
from pmt.store.uvm import Uvm
from pmt.tensor import ManagedTensor, from_tensor, held_ids, stats, table, topk
from pmt.trainers import launch

__version__ = "0.1.0"

logging.getLogger("pmt").addHandler(logging.NullHandler())

__all__ = [
    "CheckpointError",
    "Disk",
    "DistributedDataParallel",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Error",
    "Gpu",
    "Host",
    "ManagedTensor",
    "ShardError",
    "Sharded",
    "Uvm",
    "check_export",
    "checkpoint",
    "evict",
    "export",
    "files",
    "from_tensor",
    "hash_ids",
    "held_ids",
    "interop",
    "launch",
    "load",
    "load_exported",
    "manage",
    "optim",
    "prefetch",
    "save",
    "serving",
    "stats",
    "table",
    "topk",
    "unmanage",
]

"""Every private interface of torch that pmt uses, each with its reason. Import them from here.

All of them exist in torch 2.11 to 2.14, unless a comment says otherwise. To support another
version, start here.
"""

# ruff: noqa: F401, F403
# Torch's dispatcher hands out these types and containers, and exports none of them.
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree

from pmt.internals.accelerators import *
from pmt.internals.autograd import *
from pmt.internals.dispatch import *
from pmt.internals.distributed import *
from pmt.internals.fsdp import *
from pmt.internals.modules import *
from pmt.internals.shapes import *
from pmt.internals.tensors import *
from pmt.internals.tracing import *

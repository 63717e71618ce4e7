"""The protocol by which `torch.distributed.checkpoint` saves and loads a tensor in chunks."""

from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.store import blocks


class Checkpointable:
    """Each chunk is a view of a block of rows, so loading into it writes through."""

    def __create_chunk_list__(self: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        strided = self._strided
        if strided.table.is_counters:
            raise Error(
                "torch.distributed.checkpoint stores every row of a table, so it cannot keep which "
                "ids are waiting under admit_after; use pmt.save and pmt.load"
            )
        blocks.check_walk("torch.distributed.checkpoint", strided.numel, strided.table)
        return [
            ChunkStorageMetadata(
                torch.Size([run.start] + [0] * (len(strided.size) - 1)),
                torch.Size(strided.narrow(0, run).size),
            )
            for run in list(strided.runs(0)) or [range(0)]
        ]

    def __create_write_items__(self, name: str, tensor: Tensor) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self: Any, index: Any) -> Any:
        start, size = index.offset[0], len(next(self._strided.runs(0), range(0)))
        return self.detach().narrow(0, start, min(size, len(self) - start))

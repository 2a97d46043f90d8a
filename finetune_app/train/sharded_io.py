"""Write and read runs of elements as parts of whole tensors, with torch.distributed.checkpoint.

Each rank touches only its own elements, and the files hold ordinary tensors in their true shapes.
So any engine on any number of ranks can read what another wrote.
"""

import math
import pickle
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from finetune_app.core.errors import UserError, first_line
from finetune_app.core.world import World

Index = tuple[int, ...]

_IN_AN_INDEX = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata"),
        *("TensorStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # Python 3.13
}


@dataclass(frozen=True)
class Slice:
    """Consecutive elements of a tensor of `shape`, from row-major position `offset` on."""

    elements: torch.Tensor
    shape: torch.Size
    offset: int = 0

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> "Slice":
        return cls(tensor, tensor.shape)

    def boxes(self) -> dict[Index, torch.Tensor]:
        """Rectangular views of the elements, by their corners in the whole tensor."""
        if self.elements.shape == self.shape:
            return {(0,) * len(self.shape): self.elements}
        flat = self.elements.view(-1)
        boxes = list(cover(tuple(self.shape), self.offset, self.offset + len(flat)))
        parts = flat.split([math.prod(sizes) for _, sizes in boxes]) if boxes else ()
        return {corner: p.view(sizes) for (corner, sizes), p in zip(boxes, parts, strict=True)}


def cover(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The corners and sizes of boxes that tile the row-major positions `start` to `stop`."""
    row_length = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_length)
        rows = 0 if within else (stop - start) // row_length
        if rows:
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * row_length
        else:
            end = min(row_length, within + stop - start)
            for corner, sizes in cover(shape[1:], within, end):
                yield (row, *corner), (1, *sizes)
            start += end - within


def _chunk(corner: Index, box: torch.Tensor) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(corner), box.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, slices: Mapping[str, Slice]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = slices

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            dcp.WriteItem(
                MetadataIndex(key, corner),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    _chunk(corner, box), TensorProperties(box.dtype), part.shape
                ),
            )
            for key, part in self._pieces.items()
            for corner, box in part.boxes().items()
        ]
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._pieces[index.fqn].boxes()[tuple(index.offset or ())].contiguous()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(
        self, slices: Mapping[str, Slice], stored: Mapping[str, dcp.TensorStorageMetadata]
    ):
        super().__init__(flatten_state_dict=False)
        self._boxes, self._stored = {key: part.boxes() for key, part in slices.items()}, stored

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for key, boxes in self._boxes.items():
            chunks = [_chunk(corner, box) for corner, box in boxes.items()]
            items += create_read_items_for_chunk_list(key, self._stored[key], chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._boxes[index.fqn][tuple(index.offset or ())]


def save(slices: Mapping[str, Slice], folder: Path, world: World) -> None:
    """Raises OSError on every rank if any cannot write."""
    try:
        with warnings.catch_warnings(action="ignore"):  # that one process needs no group
            dcp.save(
                {},
                storage_writer=dcp.FileSystemWriter(folder),
                planner=_SavePlanner(slices),
                process_group=world.control,
                no_dist=world.size == 1,
            )
    except dcp.CheckpointException as failure:
        cause, _ = next(iter(failure.failures.values()))
        # torch.save reports a failed write as a RuntimeError, with the real reason behind it.
        raise OSError(first_line(cause.__context__ or cause)) from failure


class _IndexUnpickler(pickle.Unpickler):
    """Builds only the records that an index holds, so that a checkpoint can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        if name not in _IN_AN_INDEX.get(module, ()):
            raise UserError(f"The checkpoint is refused: its index would call {module}.{name}.")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            metadata: dcp.Metadata = _IndexUnpickler(file).load()
        # torch would unpickle any item that is not a tensor, but only tensors are asked for.
        return metadata


def contents(folder: Path) -> dict[str, dcp.TensorStorageMetadata]:
    stored = _Reader(folder).read_metadata().state_dict_metadata
    return {
        key: item for key, item in stored.items() if isinstance(item, dcp.TensorStorageMetadata)
    }


def load(slices: Mapping[str, Slice], folder: Path) -> None:
    """Fill the slices in place."""
    planner = _LoadPlanner(slices, contents(folder))
    with warnings.catch_warnings(action="ignore"):
        dcp.load({}, storage_reader=_Reader(folder), planner=planner, no_dist=True)

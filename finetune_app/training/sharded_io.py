"""Write and read runs of elements as parts of whole tensors, with torch.distributed.checkpoint.

Each rank touches only its own elements, and the files hold ordinary tensors in their true shapes.
So any engine on any number of ranks can read what another wrote.
"""

import math
import pickle
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, EnumType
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

# A checkpoint's index is a pickle. Apart from dtypes, it may name only these.
_ALLOWED_IN_INDEX = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},  # Python 3.13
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
        """Rectangular views of the elements, which the format needs, by their corners."""
        if self.elements.shape == self.shape:
            origin = (0,) * len(self.shape)
            return {origin: self.elements}
        flat = self.elements.view(-1)
        boxes = {}
        start = 0
        for corner, sizes in _tile(tuple(self.shape), self.offset, self.offset + len(flat)):
            stop = start + math.prod(sizes)
            boxes[corner] = flat[start:stop].view(sizes)
            start = stop
        return boxes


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


def load(slices: Mapping[str, Slice], folder: Path) -> None:
    """Fill the slices in place."""
    planner = _LoadPlanner(slices, contents(folder))
    with warnings.catch_warnings(action="ignore"):
        dcp.load({}, storage_reader=_SafeReader(folder), planner=planner, no_dist=True)


def contents(folder: Path) -> dict[str, dcp.TensorStorageMetadata]:
    """Each tensor's shape and type. Other items are left out, as torch would unpickle them."""
    items = _SafeReader(folder).read_metadata().state_dict_metadata
    return {key: item for key, item in items.items() if isinstance(item, dcp.TensorStorageMetadata)}


def _tile(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The corners and sizes of boxes that tile the row-major positions `start` to `stop`."""
    row_shape = shape[1:]
    row_length = math.prod(row_shape)
    while start < stop:
        row, start_in_row = divmod(start, row_length)
        whole_rows = (stop - start) // row_length
        if start_in_row == 0 and whole_rows:
            row_origin = (0,) * len(row_shape)
            yield (row, *row_origin), (whole_rows, *row_shape)
            start += whole_rows * row_length
        else:  # part of one row, which is the same problem in one dimension fewer
            stop_in_row = min(row_length, start_in_row + stop - start)
            for corner, sizes in _tile(row_shape, start_in_row, stop_in_row):
                yield (row, *corner), (1, *sizes)
            start += stop_in_row - start_in_row


def _chunk(corner: Index, box: torch.Tensor) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(corner), box.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, slices: Mapping[str, Slice]) -> None:
        super().__init__(flatten_state_dict=False)
        self._slices = slices

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, part in self._slices.items():
            for corner, box in part.boxes().items():
                index = MetadataIndex(key, corner)
                data = TensorWriteData(_chunk(corner, box), TensorProperties(box.dtype), part.shape)
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        corner = tuple(index.offset or ())
        return self._slices[index.fqn].boxes()[corner].contiguous()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(
        self, slices: Mapping[str, Slice], stored: Mapping[str, dcp.TensorStorageMetadata]
    ) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = {key: part.boxes() for key, part in slices.items()}
        self._stored = stored

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for key, boxes in self._boxes.items():
            chunks = [_chunk(corner, box) for corner, box in boxes.items()]
            items += create_read_items_for_chunk_list(key, self._stored[key], chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        corner = tuple(index.offset or ())
        return self._boxes[index.fqn][corner]


class _SafeReader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    """Builds only the records that an index holds, so that a checkpoint can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _ALLOWED_IN_INDEX.get(module, ()):
            raise UserError(f"The checkpoint is refused: its index would call {module}.{name}.")
        return super().find_class(module, name)


def _enum_member(owner: object, name: str) -> Enum:
    """Early releases of Python 3.11, such as Debian 12's, pickle one as a call of getattr."""
    if not isinstance(owner, EnumType):
        raise UserError("The checkpoint is refused: its index would call builtins.getattr.")
    member: Enum = owner[name]
    return member

"""Save and restore the state of a training. docs/reference/formats.md lists a checkpoint's keys.

A checkpoint is written under a scratch name and published by a rename. It is verified before use.
"""

import json
import shutil
import time
import uuid
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune_app.core.config import CheckpointConfig
from finetune_app.core.errors import UserError, listing
from finetune_app.core.files import flush_to_disk, read_record, to_json, write_record
from finetune_app.core.migrate import upgraded_checkpoint
from finetune_app.core.world import World
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Shard, Tensors, local
from finetune_app.tasks.predictions import Predictions
from finetune_app.tracking.recorder import Recorder
from finetune_app.training import sharded_io
from finetune_app.training.schedule import Progress
from finetune_app.training.sharded_io import Slice

MANIFEST = "state.json"
_BEST_VALIDATION = "best_predictions"  # its key in a checkpoint


@dataclass
class OptimizerState:
    """An optimizer's state by parameter name, and the running values of each of its groups."""

    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: list[dict[str, float]] = field(default_factory=list)


@dataclass
class RunState:
    """A training's progress, and the best model that it has found."""

    progress: Progress = field(default_factory=Progress)
    best_weights: Tensors = field(default_factory=dict)  # as `Engine.snapshot` gives them
    best_validation: np.ndarray | None = None  # its `Predictions.reduced`
    # Of the training images, if its head was fitted to them. They are not saved.
    best_features: Predictions | None = None


class StartingPoint(NamedTuple):
    """Where a launch takes up a training."""

    state: RunState
    optimizer: OptimizerState | None  # None for a new training
    events: int  # how many led up to it


class Checkpointer:
    """Says when a checkpoint is due, and saves it. All ranks call it."""

    def __init__(
        self,
        config: CheckpointConfig,
        root: Path,
        engine: Engine,
        state: RunState,
        recorder: Recorder,
        world: World,
    ) -> None:
        self._config = config
        self._store = CheckpointStore(root, config.keep)
        self._engine = engine
        self._state = state
        self._recorder = recorder
        self._world = world
        self._saved_step = state.progress.step
        self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks must agree before they act on it."""
        return time.monotonic() - self._saved_at > self._config.every_minutes * 60

    def is_due_at(self, step: int) -> bool:
        return step % self._config.every_steps == 0

    def save(self, optimizer: OptimizerState) -> None:
        step = self._state.progress.step
        if step == self._saved_step:  # any checkpoint of a step leads to the same future
            return
        slices = self._model_slices()
        optimizer_slices, plain_values = self._split_optimizer_state(optimizer)
        record = {
            "progress": asdict(self._state.progress),
            "world_size": self._world.size,
            "events": self._recorder.count,
            "start_checksum": _start_checksum(self._engine),
            "optimizer": {"values": plain_values, "groups": optimizer.groups},
        }
        self._write(slices | optimizer_slices, record, step)
        self._recorder.record("checkpoint", step)
        self._saved_step = step
        self._saved_at = time.monotonic()

    def _model_slices(self) -> dict[str, Slice]:
        """Only what has been trained. The rest is in the run's start/ folder."""
        engine = self._engine
        trained = engine.shards.tensors(sorted(engine.trained))
        slices = _weight_slices(engine, "model", trained | engine.buffers.averaged())
        slices |= _weight_slices(engine, "best", self._state.best_weights)
        if engine.buffers.live:
            slices[_buffers_key(self._world)] = Slice.whole(engine.buffers.packed())
        if self._state.best_validation is not None:
            slices[_BEST_VALIDATION] = Slice.whole(torch.from_numpy(self._state.best_validation))
        return slices

    def _split_optimizer_state(
        self, optimizer: OptimizerState
    ) -> tuple[dict[str, Slice], dict[str, dict[str, Any]]]:
        """Its tensors, and on rank 0 the plain values of all ranks."""
        slices = {}
        plain_values: dict[str, dict[str, Any]] = {}
        for name, values in optimizer.parameters.items():
            shard = self._engine.shards.by_name[name]
            for key, value in values.items():
                if not isinstance(value, torch.Tensor):
                    plain_values.setdefault(name, {})[key] = value
                    continue
                is_sharded = value.shape == shard.parameter.shape
                slices[f"optimizer.{name}.{key}"] = _slice(value, shard if is_sharded else None)
        for values_of_rank in self._world.gather_on_main(plain_values):
            plain_values |= values_of_rank
        return slices, plain_values

    def _write(self, slices: dict[str, Slice], record: dict[str, Any], step: int) -> None:
        world = self._world
        scratch = world.on_main(self._store.scratch)
        try:
            sharded_io.save(slices, scratch, world)
            world.on_main(lambda: self._store.publish(scratch, step, record))
        except OSError as error:
            if world.is_main:
                shutil.rmtree(scratch, ignore_errors=True)
            raise UserError(
                f"Cannot write a checkpoint in {scratch.parent}: {error}. Earlier checkpoints are "
                "intact: free some space and run the same command again."
            ) from error


def load_checkpoint(folder: Path | None, engine: Engine, world: World) -> StartingPoint:
    """Load its weights into the engine. Without a checkpoint, the training is new."""
    if folder is None:
        return StartingPoint(RunState(), None, 0)
    record = upgraded_checkpoint(read_record(folder / MANIFEST))
    if record["start_checksum"] not in (None, _start_checksum(engine)):
        raise UserError(
            f"{folder} was trained from other weights than those in the run's start/ folder. If "
            "that is damaged, delete it: it is then built again from the pretrained weights."
        )

    # Empty tensors are laid out for everything, and then filled by one read.
    stored = sharded_io.contents(folder)
    state = RunState(Progress.from_json(record["progress"]))
    weights = _empty_weights(engine, "model", stored)
    slices = _weight_slices(engine, "model", weights)
    # Each rank's own statistics make the resume exact. Other ranks start from their average.
    buffers_key = _buffers_key(world)
    if buffers_key in stored and record["world_size"] == world.size:
        slices[buffers_key] = Slice.whole(_empty(stored[buffers_key]))
    if state.progress.best:
        state.best_weights = _empty_weights(engine, "best", stored)
        slices |= _weight_slices(engine, "best", state.best_weights)
    if _BEST_VALIDATION in stored:
        rows = _empty(stored[_BEST_VALIDATION])
        slices[_BEST_VALIDATION] = Slice.whole(rows)
        state.best_validation = rows.numpy()
    _refuse_other_shapes(slices, stored, folder)
    optimizer = OptimizerState(record["optimizer"]["values"], record["optimizer"]["groups"])
    slices |= _add_empty_optimizer_state(optimizer, engine, stored)

    sharded_io.load(slices, folder)
    if buffers_key in slices:
        weights |= engine.buffers.unpack(slices[buffers_key].elements)
    engine.load(weights)
    return StartingPoint(state, optimizer, record["events"])


class CheckpointStore:
    """The checkpoint folders of one training. For rank 0 alone."""

    def __init__(self, root: Path, keep: int = 1) -> None:
        self._root = root
        self._keep = keep

    def published(self) -> list[Path]:
        """Newest first."""
        return sorted(self._root.glob("step-" + "[0-9]" * 9), reverse=True)

    def scratch(self) -> Path:
        for leftover in self._root.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return self._root / f".partial-{uuid.uuid4().hex[:8]}"

    def publish(self, scratch: Path, step: int, record: dict[str, Any]) -> None:
        record = record | {"files": {path.name: _file_checksum(path) for path in scratch.iterdir()}}
        write_record(scratch / MANIFEST, record | {"checksum": _record_checksum(record)})
        flush_to_disk(scratch)
        scratch.rename(self._root / f"step-{step:09d}")
        flush_to_disk(self._root)
        for old in self.published()[self._keep :]:
            # Renamed first, so that a kill cannot leave half of it looking like a checkpoint.
            renamed = old.rename(old.with_name(f".partial-{old.name}"))
            shutil.rmtree(renamed, ignore_errors=True)

    def newest_sound(self) -> tuple[Path | None, dict[Path, str]]:
        """The checkpoint to resume from, and what is wrong with each newer one."""
        damaged: dict[Path, str] = {}
        for folder in self.published():
            problem = _damage(folder)
            if not problem:
                return folder, damaged
            damaged[folder] = problem
        if damaged:
            problems = listing(f"{folder}: {problem}" for folder, problem in damaged.items())
            raise UserError(
                f"Every checkpoint is damaged:{problems}\nRestore one from a backup, or start "
                "again in another run.dir."
            )
        return None, damaged


def set_aside(folder: Path) -> None:
    """Free a damaged checkpoint's name, without deleting what might be recovered."""
    folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:4]}"))


def _damage(folder: Path) -> str | None:
    try:
        record = json.loads((folder / MANIFEST).read_bytes())
        checksum = record["checksum"]
    except (OSError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    read_record(folder / MANIFEST)  # a newer format is no damage, and must not be passed over
    if checksum != _record_checksum(record):
        return f"{MANIFEST} has changed"
    for name, expected in record["files"].items():
        if not (folder / name).is_file() or _file_checksum(folder / name) != expected:
            return f"{name} is missing or has changed"
    return None


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _record_checksum(record: dict[str, Any]) -> int:
    covered = {key: record[key] for key in record if key not in ("format_version", "checksum")}
    return zlib.crc32(to_json(covered).encode())


def _start_checksum(engine: Engine) -> int:
    return zlib.crc32(repr(sorted(engine.start_checksums.items())).encode())


def _buffers_key(world: World) -> str:
    return f"buffers_of_rank.{world.rank}"


def _slice(tensor: torch.Tensor, shard: Shard | None) -> Slice:
    return Slice(local(tensor), shard.shape, shard.offset) if shard else Slice.whole(tensor)


def _weight_slices(engine: Engine, prefix: str, weights: Tensors) -> dict[str, Slice]:
    shards = engine.shards.by_name
    return {f"{prefix}.{name}": _slice(value, shards.get(name)) for name, value in weights.items()}


def _empty(entry: Any) -> torch.Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def _empty_weights(engine: Engine, prefix: str, stored: dict[str, Any]) -> Tensors:
    names = [name for name in engine.start if f"{prefix}.{name}" in stored]
    tensors = engine.shards.tensors(names) | engine.buffers.live
    return {name: torch.empty_like(tensor, device="cpu") for name, tensor in tensors.items()}


def _add_empty_optimizer_state(
    optimizer: OptimizerState, engine: Engine, stored: dict[str, Any]
) -> dict[str, Slice]:
    slices = {}
    for key, entry in stored.items():
        if not key.startswith("optimizer."):
            continue
        name, _, state_key = key.removeprefix("optimizer.").rpartition(".")
        shard = engine.shards.by_name[name]
        if entry.size == shard.shape:
            value = torch.zeros_like(shard.parameter)
            slices[key] = _slice(value, shard)
        else:
            value = _empty(entry)
            slices[key] = Slice.whole(value)
        optimizer.parameters.setdefault(name, {})[state_key] = value
    return slices


def _refuse_other_shapes(slices: dict[str, Slice], stored: dict[str, Any], folder: Path) -> None:
    expected = {key: part.shape for key, part in slices.items()}
    actual = {key: stored[key].size for key in stored if key in slices or key.startswith("model.")}
    for key in expected | actual:
        if expected.get(key) != actual.get(key):
            raise UserError(f"The model has changed since {folder} was saved: {key} differs.")

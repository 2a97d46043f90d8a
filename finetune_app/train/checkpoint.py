"""Put a run's state and its best model on disk, when they are due."""

import json
import shutil
import time
import uuid
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune_app.core.config import CheckpointConfig
from finetune_app.core.errors import UserError, listing
from finetune_app.core.files import flush_to_disk, read_record, to_json, write_record
from finetune_app.core.migrate import upgraded
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Shard, Tensors, local
from finetune_app.models.mapped import OnDisk
from finetune_app.tracking.recorder import Recorder
from finetune_app.train import sharded_io
from finetune_app.train.schedule import Best, Progress
from finetune_app.train.sharded_io import Slice

# What changes while a run trains, besides the model's own weights.


@dataclass
class OptimizerState:
    """An optimizer's state by parameter name, and the running values of each of its groups."""

    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: list[dict[str, float]] = field(default_factory=list)


@dataclass
class RunState:
    """A run's progress, and the best model that it has found."""

    progress: Progress = field(default_factory=Progress)
    # As `Engine.snapshot` gives them.
    best_weights: Tensors = field(default_factory=dict)
    # The task's row for each validation image.
    best_table: torch.Tensor | None = None
    # The training images' features, if the head was fitted to them. Never in a checkpoint.
    best_features: torch.Tensor | None = None
    # Whether those weights have since learned from the validation images. Never in a checkpoint.
    refitted: bool = False
    # What scores novelty under those weights, once the run closes. Never in a checkpoint.
    novelty: dict[str, np.ndarray] = field(default_factory=dict)


# The checkpoint folders of a run: published by a rename, verified before use, then pruned.


MANIFEST = "state.json"


class CheckpointStore:
    """For rank 0 alone."""

    def __init__(self, root: Path, keep: int = 1) -> None:
        self._root, self._keep = root, keep

    def published(self) -> list[Path]:
        """Newest first."""
        return sorted(self._root.glob("step-" + "[0-9]" * 9), reverse=True)

    def scratch(self) -> Path:
        for leftover in self._root.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return self._root / f".partial-{uuid.uuid4().hex[:8]}"

    def publish(self, scratch: Path, step: int, record: dict[str, Any]) -> None:
        record = record | {"files": {path.name: _checksum(path) for path in scratch.iterdir()}}
        write_record(scratch / MANIFEST, record | {"checksum": _record_checksum(record)})
        flush_to_disk(scratch)
        scratch.rename(self._root / f"step-{step:09d}")
        flush_to_disk(self._root)
        for old in self.published()[self._keep :]:
            # Renamed first, so that a kill cannot leave half of it looking like a checkpoint.
            shutil.rmtree(old.rename(old.with_name(f".partial-{old.name}")), ignore_errors=True)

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


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _record_checksum(record: dict[str, Any]) -> int:
    covered = {key: record[key] for key in record if key not in ("format_version", "checksum")}
    return zlib.crc32(to_json(covered).encode())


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
        if not (folder / name).is_file() or _checksum(folder / name) != expected:
            return f"{name} is missing or has changed"
    return None


# Save and restore the state of a run. docs/formats.md lists the keys.


def save_checkpoint(
    store: CheckpointStore,
    engine: Engine,
    state: RunState,
    optimizer: OptimizerState,
    events: int,
    world: World,
) -> None:
    trained = engine.shards.tensors(sorted(engine.trained))
    slices = _weight_slices(engine, "model", trained | engine.buffers.averaged())
    slices |= _weight_slices(engine, "best", state.best_weights)
    if engine.buffers.live:
        slices[f"buffers_of_rank.{world.rank}"] = Slice.whole(engine.buffers.packed())
    if state.best_table is not None:
        slices["best_predictions"] = Slice.whole(state.best_table)

    plain_values: dict[str, dict[str, Any]] = {}
    for name, values in optimizer.parameters.items():
        shard = engine.shards.by_name[name]
        for key, value in values.items():
            if isinstance(value, torch.Tensor):
                per_element = value.shape == shard.parameter.shape
                slices[f"optimizer.{name}.{key}"] = _slice(value, shard if per_element else None)
            else:
                plain_values.setdefault(name, {})[key] = value
    for others in world.gather_on_main(plain_values):
        plain_values |= others

    record = {
        "progress": asdict(state.progress),
        "world_size": world.size,
        "events": events,
        "start_checksum": _start_checksum(engine),
        "optimizer": {"values": plain_values, "groups": optimizer.groups},
    }
    scratch = world.on_main(store.scratch)
    try:
        sharded_io.save(slices, scratch, world)
        world.on_main(lambda: store.publish(scratch, state.progress.step, record))
    except OSError as error:
        if world.is_main:
            shutil.rmtree(scratch, ignore_errors=True)
        raise UserError(
            f"Cannot write a checkpoint in {scratch.parent}: {error}. Earlier checkpoints are "
            "intact: free some space and run the same command again."
        ) from error


def load_checkpoint(
    folder: Path, engine: Engine, world: World
) -> tuple[RunState, OptimizerState, int]:
    """Load the weights into the engine. The number counts the events that led up to them."""
    record, stored = upgraded(read_record(folder / MANIFEST)), sharded_io.contents(folder)
    if record.get("start_checksum") not in (None, _start_checksum(engine)):
        raise UserError(
            f"{folder} was trained from other weights than those in the run's start/ folder. If "
            "that is damaged, delete it: it is then built again from the pretrained weights."
        )
    state = RunState(Progress.from_json(record["progress"]))
    weights = _empty_weights(engine, "model", stored)
    slices = _weight_slices(engine, "model", weights)
    # Each rank's own statistics make the resume exact. Other ranks start from their average.
    own_buffers = f"buffers_of_rank.{world.rank}"
    if own_buffers in stored and record["world_size"] == world.size:
        slices[own_buffers] = Slice.whole(_empty(stored[own_buffers]))
    if state.progress.best:
        state.best_weights = _empty_weights(engine, "best", stored)
        slices |= _weight_slices(engine, "best", state.best_weights)
    if "best_predictions" in stored:
        state.best_table = _empty(stored["best_predictions"])
        slices["best_predictions"] = Slice.whole(state.best_table)
    expected = {key: part.shape for key, part in slices.items()}
    found = {k: stored[k].size for k in stored if k in slices or k.startswith("model.")}
    if unfit := [key for key in expected | found if expected.get(key) != found.get(key)]:
        raise UserError(f"The model has changed since {folder} was saved: {unfit[0]} differs.")

    optimizer = OptimizerState(record["optimizer"]["values"], record["optimizer"]["groups"])
    for key in (key for key in stored if key.startswith("optimizer.")):
        name, _, field = key.removeprefix("optimizer.").rpartition(".")
        shard = engine.shards.by_name[name]
        per_element = stored[key].size == shard.shape
        value = torch.zeros_like(shard.parameter) if per_element else _empty(stored[key])
        optimizer.parameters.setdefault(name, {})[field] = value
        slices[key] = _slice(value, shard if per_element else None)

    sharded_io.load(slices, folder)
    if own_buffers in slices:
        weights |= engine.buffers.unpack(slices[own_buffers].elements)
    engine.load(weights)
    return state, optimizer, record["events"]


def _start_checksum(engine: Engine) -> int:
    return zlib.crc32(repr(sorted(engine.start_checksums.items())).encode())


def _slice(tensor: torch.Tensor, shard: Shard | None) -> Slice:
    return Slice(local(tensor), shard.shape, shard.offset) if shard else Slice.whole(tensor)


def _weight_slices(engine: Engine, prefix: str, weights: Tensors) -> dict[str, Slice]:
    shards = engine.shards.by_name
    return {f"{prefix}.{name}": _slice(value, shards.get(name)) for name, value in weights.items()}


def _empty(entry: Any) -> torch.Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def _empty_weights(engine: Engine, prefix: str, stored: dict[str, Any]) -> Tensors:
    own = engine.shards.tensors(name for name in engine.start if f"{prefix}.{name}" in stored)
    return {
        name: torch.empty_like(tensor, device="cpu")
        for name, tensor in (own | engine.buffers.live).items()
    }


# Put a run's state and its best model on disk, when they are due.


class Checkpointer:
    """Saves checkpoints, and hands each new best model to any `write_model` on rank 0."""

    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        engine: Engine,
        state: RunState,
        recorder: Recorder,
        write_model: Callable[[Tensors, bool], None] | None,
        world: World,
    ) -> None:
        self._config, self._engine, self._state = config, engine, state
        self._recorder, self._write_model, self._world = recorder, write_model, world
        self._folder, self._store = folder, CheckpointStore(folder.checkpoints, config.keep)
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()
        self._published: Best | None = None

    def is_overdue(self) -> bool:
        """By this rank's clock, so the ranks must agree before they act on it."""
        return time.monotonic() - self._saved_at > self._config.every_minutes * 60

    def is_due_at(self, step: int) -> bool:
        return step % self._config.every_steps == 0

    def save(self, optimizer: OptimizerState) -> None:
        state, step = self._state, self._state.progress.step
        if step != self._saved_step:  # any checkpoint of a step leads to the same future
            events = self._recorder.count
            save_checkpoint(self._store, self._engine, state, optimizer, events, self._world)
            self._recorder.record("checkpoint", step)
            self._saved_step, self._saved_at = step, time.monotonic()
        self.publish_best()

    def publish_best(self, final: bool = False) -> None:
        write = self._write_model
        if not write or (self._state.progress.best is self._published and not final):
            return
        weights = self._whole(self._state.best_weights)
        names = self._engine.state_names.items()
        self._world.on_main(lambda: write({k: weights[n] for k, n in names}, final))
        self._published = self._state.progress.best

    def _whole(self, own: Tensors) -> Tensors:
        """On rank 0, every tensor of the model: gathered into a file, or from the start's."""
        engine = self._engine
        whole = engine.start | own
        if engine.shards.shard_size > 1:
            names = [name for name in engine.start if name in own]
            gathered = {}
            if self._world.is_main:
                with OnDisk(self._folder.checkpoints):
                    gathered = {name: torch.empty_like(engine.start[name]) for name in names}
            for name in names:
                engine.shards.gather(name, own[name], gathered.get(name))
            whole |= gathered
        return whole

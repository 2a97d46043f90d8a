"""Save and restore the state of a run. docs/formats.md lists the keys."""

import shutil
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from finetune_app.checkpoint import sharded_io
from finetune_app.checkpoint.migrate import upgraded
from finetune_app.checkpoint.sharded_io import Slice
from finetune_app.checkpoint.state import OptimizerState, RunState
from finetune_app.checkpoint.store import MANIFEST, CheckpointStore
from finetune_app.engines.engine import Engine
from finetune_app.engines.shards import Shard, Tensors, local
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import read_record
from finetune_app.runtime.world import World
from finetune_app.thaw.progress import Progress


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

"""Save and restore the state of a run. docs/formats.md lists the keys."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from finetune_app.checkpoint import sharded_io
from finetune_app.checkpoint.sharded_io import Piece
from finetune_app.checkpoint.store import MANIFEST, CheckpointStore
from finetune_app.engines.shards import Shard, local
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import read_record
from finetune_app.thaw.progress import Progress
from finetune_app.training.job import Job
from finetune_app.training.optimizer import States
from finetune_app.training.state import State
from finetune_app.training.validation import Predictions


def _piece(tensor: torch.Tensor, shard: Shard | None) -> Piece:
    return Piece(local(tensor), shard.shape, shard.offset) if shard else Piece.whole(tensor)


def _weight_pieces(state: State, prefix: str, weights: dict[str, torch.Tensor]) -> dict[str, Piece]:
    shards = state.engine.shards.by_name
    return {f"{prefix}.{name}": _piece(value, shards.get(name)) for name, value in weights.items()}


def save_checkpoint(job: Job, state: State, shelf: CheckpointStore, events: int) -> None:
    world, engine = job.world, state.engine
    pieces = _weight_pieces(state, "model", engine.shards.tensors() | engine.buffers.averaged())
    pieces |= _weight_pieces(state, "best", state.best_weights)
    if engine.buffers.live:
        pieces[f"buffers_of_rank.{world.rank}"] = Piece.whole(engine.buffers.packed())
    if state.best_predictions:
        pieces["best_predictions"] = Piece.whole(state.best_predictions.table)

    plain_values: States = {}
    for name, values in state.optimizer.states().items():
        shard = engine.shards.by_name[name]
        for key, value in values.items():
            if isinstance(value, torch.Tensor):
                per_element = value.shape == shard.parameter.shape
                pieces[f"optimizer.{name}.{key}"] = _piece(value, shard if per_element else None)
            else:
                plain_values.setdefault(name, {})[key] = value
    for others in world.gather_on_main(plain_values):
        plain_values |= others

    record = {
        "progress": asdict(state.progress),
        "world_size": world.size,
        "events": events,
        "optimizer": {"values": plain_values, "groups": state.optimizer.counters()},
    }
    scratch = world.on_main(shelf.scratch)
    try:
        sharded_io.save(pieces, scratch, world)
        world.on_main(lambda: shelf.publish(scratch, state.progress.step, record))
    except OSError as error:
        if world.is_main:
            shelf.remove(scratch)
        raise UserError(
            f"Cannot write a checkpoint in {scratch.parent}: {error}. Earlier checkpoints are "
            "intact: free some space and run the same command again."
        ) from error


def load_checkpoint(job: Job, state: State, folder: Path) -> dict[str, Any]:
    """Restore `state` in place, and return the checkpoint's record."""
    record, stored = read_record(folder / MANIFEST), sharded_io.contents(folder)
    engine = state.engine
    state.progress = Progress.from_json(record["progress"])
    phase = job.schedule.phases[len(state.progress.phases) - 1]

    def empty(key: str) -> torch.Tensor:
        return torch.empty(stored[key].size, dtype=stored[key].properties.dtype)

    def empty_weights() -> dict[str, torch.Tensor]:
        return engine.shards.snapshot() | engine.buffers.unpack(engine.buffers.packed().clone())

    weights = empty_weights()
    pieces = _weight_pieces(state, "model", weights)
    # Each rank's own statistics make the resume exact. Other ranks start from their average.
    own_buffers = f"buffers_of_rank.{job.world.rank}"
    if own_buffers in stored and record["world_size"] == job.world.size:
        pieces[own_buffers] = Piece.whole(empty(own_buffers))
    if state.progress.best:
        state.best_weights = empty_weights()
        state.best_predictions = Predictions(empty("best_predictions"))
        pieces |= _weight_pieces(state, "best", state.best_weights)
        pieces["best_predictions"] = Piece.whole(state.best_predictions.table)
    if unfit := [k for k, p in pieces.items() if k not in stored or stored[k].size != p.shape]:
        raise UserError(f"The model has changed since {folder} was saved: {unfit[0]} differs.")

    optimizer_states: States = record["optimizer"]["values"]
    for key in (key for key in stored if key.startswith("optimizer.")):
        name, _, field = key.removeprefix("optimizer.").rpartition(".")
        shard = engine.shards.by_name[name]
        per_element = stored[key].size == shard.shape
        value = torch.zeros_like(shard.parameter) if per_element else empty(key)
        optimizer_states.setdefault(name, {})[field] = value
        pieces[key] = _piece(value, shard if per_element else None)

    sharded_io.load(pieces, folder)
    if own_buffers in pieces:
        weights |= engine.buffers.unpack(pieces[own_buffers].elements)
    engine.load(weights)
    state.optimizer.enter(phase)
    state.optimizer.load(optimizer_states, record["optimizer"]["groups"])
    return record

"""Rank 0 opens the run folder: for a new run, to resume one, or to find it finished."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from finetune_app.checkpoint.store import MANIFEST, CheckpointStore, set_aside
from finetune_app.config import Config, PhaseConfig
from finetune_app.config.resuming import compare, keeping_stored, read_stored_config, write_config
from finetune_app.data.dataset import Dataset
from finetune_app.runtime.budget import seconds_used
from finetune_app.runtime.errors import UserError, listing
from finetune_app.runtime.files import FORMAT_VERSION, read_record, write_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.tracking.wandb_sink import new_run_id


@dataclass(frozen=True)
class FolderState:
    """What a launch finds in its run folder, and the config that it goes on with."""

    config: Config
    finished: bool = False
    # The stored settings and decisions hold, even if there is no checkpoint yet.
    continues: bool = False
    checkpoint: Path | None = None
    damaged: dict[Path, str] = field(default_factory=dict)
    seconds_used: float = 0.0

    def warnings(self) -> list[str]:
        return [
            f"Checkpoint {path.name} is damaged ({problem}). Falling back to an earlier one."
            for path, problem in self.damaged.items()
        ]


def inspect_folder(folder: RunFolder, config: Config) -> FolderState:
    """Changes nothing, and reads no image."""
    folder.refuse_foreign_files()
    summary = read_record(folder.summary) if folder.summary.exists() else {}
    finished, used = summary.get("status") == "finished", seconds_used(folder.read_events())
    if finished:
        stored, kept = _configs(folder, config)
        differences, longer = compare(stored, kept, len(summary["phases"]))
        _refuse(folder, differences)
        if not ((longer or summary["steps_left"]) and _allows_more(kept, stored, summary)):
            return FolderState(kept, finished=True)

    checkpoint, damaged = CheckpointStore(folder.checkpoints, 1).newest_sound()
    if checkpoint:
        stored, kept = _configs(folder, config)
        begun = len(read_record(checkpoint / MANIFEST)["progress"]["phases"])
        _refuse(folder, compare(stored, kept, begun)[0])
        return FolderState(kept, False, True, checkpoint, damaged, used)
    if finished:
        raise UserError(f"{folder.path} cannot train for longer: its checkpoints are gone.")
    if folder.decisions.exists() and folder.config.exists():
        stored, kept = _configs(folder, config)
        if not compare(stored, kept, 0)[0]:
            return FolderState(kept, continues=True, seconds_used=used)
    # Without a checkpoint nothing can be lost, so a failed start may be retried with any config.
    return FolderState(config)


def refuse_changed_inputs(
    folder: RunFolder, dataset: Dataset, file_phases: Sequence[PhaseConfig]
) -> None:
    """The contents behind the paths that a resume may change."""
    differences = dataset.differences(read_record(folder.dataset)["images"])
    stored = [PhaseConfig(**phase) for phase in read_record(folder.identity)["schedule_file"]]
    if stored != list(file_phases):
        differences.insert(0, "the contents of thaw.file")
    _refuse(folder, differences)


def claim_folder(folder: RunFolder, dataset: Dataset, file_phases: Sequence[PhaseConfig]) -> None:
    """The first writes of a run that starts from nothing."""
    run_id = read_record(folder.identity)["id"] if folder.identity.exists() else new_run_id()
    schedule_file = list(map(asdict, file_phases))
    write_record(folder.identity, {"id": run_id, "schedule_file": schedule_file})
    write_record(folder.dataset, {"images": dataset.fingerprint()})
    folder.decisions.unlink(missing_ok=True)


def begin_launch(folder: RunFolder, config: Config, found: FolderState) -> None:
    """Once the model and any checkpoint have loaded, so that a failed launch changes nothing."""
    launch = {"format_version": FORMAT_VERSION, "cwd": os.getcwd()}
    write_record(folder.identity, read_record(folder.identity) | launch)
    write_config(folder.config, config)
    for outdated in folder.results():
        outdated.unlink(missing_ok=True)
    for path in found.damaged:
        set_aside(path)


def _configs(folder: RunFolder, config: Config) -> tuple[Config, Config]:
    stored = read_stored_config(folder.config)
    # Format 1 did not store whether a phase is cached, and could not cut every model that we can.
    uncut = "Trunk cache not used: the model cannot be cut."
    if stored.cache.trunk == "auto" and any(e.get("message") == uncut for e in folder.history()):
        stored.cache.trunk = "false"
    return stored, keeping_stored(config, stored)


def _allows_more(config: Config, stored: Config, summary: dict[str, Any]) -> bool:
    steps, minutes = config.run.max_steps, config.run.minutes
    has_time = not (summary.get("out_of_time") and minutes and minutes <= (stored.run.minutes or 0))
    return has_time and (steps is None or steps > summary["steps"])


def _refuse(folder: RunFolder, differences: Sequence[str]) -> None:
    if differences:
        raise UserError(
            f"{folder.path} holds a run with another config or data set:{listing(differences, 20)}"
            "\nUndo these to resume it, or set another run.dir."
        )

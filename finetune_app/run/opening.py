"""Rank 0 opens the run folder: for a new run, to resume one, or to find it finished."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from finetune_app.core.config import Config, PhaseConfig
from finetune_app.core.config.stored import write_config
from finetune_app.core.deadline import seconds_used
from finetune_app.core.errors import UserError, listing
from finetune_app.core.files import FORMAT_VERSION, read_record, replacing, write_record
from finetune_app.core.migrate import earlier_sides, has_first_model, read_configs, stored_listing
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.copies import Seen
from finetune_app.data.dataset import Dataset
from finetune_app.data.fingerprint import changes_since, listing_of
from finetune_app.data.look_alikes import Earlier, Links
from finetune_app.data.samples import Source
from finetune_app.extras.distill.student import Lesson
from finetune_app.run.parents import seen_by_parents
from finetune_app.tracking.wandb_sink import new_run_id
from finetune_app.train.checkpoint import MANIFEST, CheckpointStore, set_aside

_PLACES = ("more_labels", "root", "labels")


@dataclass(frozen=True)
class FolderState:
    """What a launch finds in its run folder."""

    finished: bool = False
    # The stored plan and decisions hold, even if there is no checkpoint yet.
    continues: bool = False
    resolved: dict[str, Any] = field(default_factory=dict)  # the plan's values
    checkpoint: Path | None = None
    damaged: dict[Path, str] = field(default_factory=dict)
    seconds_used: float = 0.0
    has_folds: bool = False  # a fold has finished, or has a checkpoint

    def warnings(self) -> list[str]:
        return [
            f"Checkpoint {path.name} is damaged ({problem}). Falling back to an earlier one."
            for path, problem in self.damaged.items()
        ]


def inspect_folder(folder: RunFolder, request: Config) -> FolderState:
    """Changes nothing, and reads no image."""
    folder.refuse_foreign_files()
    summary = read_record(folder.summary) if folder.summary.exists() else {}
    if summary.get("status") == "finished":
        stored = read_configs(folder)
        differences, longer = stored.compare(request, len(summary["phases"]))
        _refuse(folder, differences)
        if not ((longer or summary["steps_left"]) and _allows_more(request, stored.plan, summary)):
            if any(getattr(request.data, k) != getattr(stored.request.data, k) for k in _PLACES):
                raise UserError(
                    f"The run in {folder.path} has finished, with another data.root or "
                    "data.labels. Set another run.dir for this data."
                )
            return FolderState(finished=True)

    folds = folder.begun_folds()
    used = max(seconds_used(own.read_events()) for own in (folder, *folds))
    has_folds = any(f.summary.exists() or CheckpointStore(f.checkpoints).published() for f in folds)
    checkpoint, damaged = CheckpointStore(folder.checkpoints).newest_sound()
    if checkpoint:
        stored = read_configs(folder)
        begun = len(read_record(checkpoint / MANIFEST)["progress"]["phases"])
        _refuse(folder, stored.compare(request, begun)[0])
        return FolderState(False, True, stored.resolved(), checkpoint, damaged, used, has_folds)
    may_go = has_first_model(folder) and not _starts_from(folder, request)
    if (folder.model.exists() and not may_go) or summary.get("status") == "finished":
        raise UserError(
            f"{folder.path} has no checkpoints to go on from, and a new start would replace its "
            "model. Set another run.dir. To train that model further, add "
            f"{shlex.quote(f'model.weights={folder.model}')}."
        )
    if has_folds or (folder.decisions.exists() and folder.config.exists()):
        stored = read_configs(folder)
        if not (differences := stored.compare(request, 0)[0]):
            return FolderState(False, True, stored.resolved(), None, {}, used, has_folds)
        if has_folds:
            _refuse(folder, differences)
    # Nothing can be lost yet, so a failed start may be retried with any request.
    return FolderState()


def refuse_changed_inputs(
    folder: RunFolder, dataset: Dataset, file_phases: Sequence[PhaseConfig], lesson: Lesson | None
) -> None:
    """The contents behind the paths that a resume may change."""
    differences = dataset.differences(read_record(folder.dataset)["images"])
    stored = [PhaseConfig(**phase) for phase in read_record(folder.identity)["schedule_file"]]
    if stored != list(file_phases):
        differences.insert(0, "the contents of thaw.file")
    for key, digest in lesson.digests.items() if lesson else ():
        if read_record(folder.dataset)["distill"][key] != digest:
            differences.append(f"the contents of distill.{key}")
    _refuse(folder, differences)


def claim_folder(
    folder: RunFolder, dataset: Dataset, file_phases: Sequence[PhaseConfig], lesson: Lesson | None
) -> None:
    """The first writes of a run that starts from nothing."""
    start_afresh(folder, file_phases)
    with replacing(folder.relations) as scratch:
        links = dataset.relations.look_alikes._asdict()
        np.savez(scratch, **links, **dataset.inherited.to_arrays())  # type: ignore[arg-type]
    record = {"images": dataset.fingerprint(), "distill": lesson and lesson.digests}
    write_record(folder.dataset, record | {"listing": listing_of(dataset.source)})


def read_earlier(folder: RunFolder, config: Config, source: Source) -> Earlier:
    """What the split of a run that resumes was made from."""
    if folder.relations.exists():
        arrays = np.load(folder.relations)
        return Earlier(Seen.from_arrays(arrays), Links(arrays["pairs"], arrays["distances"]))
    training = map(source.name, np.flatnonzero(source.splits == 0).tolist())
    return Earlier(seen_by_parents(config), sides=earlier_sides(folder, training))


def refuse_changed_images(folder: RunFolder, source: Source) -> None:
    """Of a run that has finished."""
    stored = read_record(folder.dataset)
    if changes := changes_since(stored["images"], stored_listing(folder), source):
        raise UserError(
            f"The run in {folder.path} has finished, and its images have changed since:"
            f"{listing(changes)}\nSet another run.dir to train on them."
        )


def start_afresh(folder: RunFolder, file_phases: Sequence[PhaseConfig] = ()) -> None:
    """Mark the folder as a run's, and clear what a failed start has left."""
    known = read_record(folder.identity) if folder.identity.exists() else {"id": new_run_id()}
    write_record(folder.identity, known | {"schedule_file": list(map(asdict, file_phases))})
    folder.decisions.unlink(missing_ok=True)
    shutil.rmtree(folder.folds, ignore_errors=True)


def begin_launch(folder: RunFolder, request: Config, plan: Config, found: FolderState) -> None:
    """Once the model and any checkpoint have loaded, so that a failed launch changes nothing."""
    launch = {"format_version": FORMAT_VERSION, "cwd": os.getcwd()}
    write_record(folder.identity, read_record(folder.identity) | launch)
    write_config(folder.request, request)
    write_config(folder.config, plan)
    for outdated in folder.results():
        outdated.unlink(missing_ok=True)
    for path in found.damaged:
        set_aside(path)


def _starts_from(folder: RunFolder, request: Config) -> bool:
    named = filter(None, (request.model.name, request.model.weights, request.distill.teacher))
    paths = (Path(name).expanduser().resolve() for name in named)
    return any(
        path == folder.path.resolve() or path.is_relative_to(folder.model.resolve())
        for path in paths
    )


def _allows_more(config: Config, stored: Config, summary: dict[str, Any]) -> bool:
    steps, minutes = config.run.max_steps, config.run.minutes
    has_time = not (summary.get("out_of_time") and minutes and minutes <= (stored.run.minutes or 0))
    return has_time and (steps is None or steps > summary["steps"])


def _refuse(folder: RunFolder, differences: Sequence[str]) -> None:
    if differences:
        raise UserError(
            f"{folder.path} holds a run with another config or data set:{listing(differences, 20)}"
            "\nSet another run.dir, or resume it with its own settings and images: "
            f"finetune-app resume {shlex.quote(str(folder.path))}"
        )

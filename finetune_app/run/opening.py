"""Open the run folder: for a new run, to resume one, or to find it finished.

Rank 0 does this alone, apart from `report_finished`.
"""

import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from finetune_app.core import migrate, terminal
from finetune_app.core.config import Config, PhaseConfig
from finetune_app.core.config.stored import write_config
from finetune_app.core.deadline import seconds_used
from finetune_app.core.errors import UserError, listing
from finetune_app.core.files import FORMAT_VERSION, read_record, replacing, write_record
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.fingerprint import changes_since, listing_of
from finetune_app.data.samples import Source
from finetune_app.models.backbone import Backbone, has_start, save_start
from finetune_app.run.ending import write_run_report
from finetune_app.run.plan import Plan, StoredPlan, open_data
from finetune_app.tracking.wandb_sink import run_id_or
from finetune_app.training.checkpoint import MANIFEST, CheckpointStore, set_aside
from finetune_app.training.phases import phase_configs

_DATA_PATH_KEYS = ("more_labels", "corrections", "root", "labels")


@dataclass(frozen=True)
class FolderState:
    """What a launch finds in its run folder. The defaults are those of a new run."""

    finished: bool = False
    stored: StoredPlan | None = None  # it holds even if there is no checkpoint yet
    checkpoint: Path | None = None
    damaged: dict[Path, str] = field(default_factory=dict)  # newer checkpoints, and their faults
    seconds_used: float = 0.0

    def warnings(self) -> list[str]:
        return [
            f"Checkpoint {path.name} is damaged ({problem}). Falling back to an earlier one."
            for path, problem in self.damaged.items()
        ]


def open_folder(folder: RunFolder, request: Config, lock: ExitStack) -> FolderState:
    """Lock it for as long as `lock` is open. Changes nothing else, and reads no image."""
    lock.enter_context(folder.locked())
    folder.refuse_foreign_files()
    summary = migrate.read_summary(folder) if folder.summary.exists() else {}
    has_finished = summary.get("status") == "finished"
    if has_finished and not _asks_for_more(folder, request, summary):
        return FolderState(finished=True)

    folds = folder.begun_folds()
    used = max(seconds_used(training.read_events()) for training in (folder, *folds))
    checkpoint, damaged = CheckpointStore(folder.checkpoints).newest_sound()
    if checkpoint:
        configs = migrate.read_configs(folder, request)
        phases_begun = len(read_record(checkpoint / MANIFEST)["progress"]["phases"])
        _refuse(folder, configs.compare(request, phases_begun).differences)
        stored = StoredPlan(folder, configs.resolved(), has_start(folder.start))
        return FolderState(False, stored, checkpoint, damaged, used)

    if has_finished or _would_replace_model(folder, request):
        raise UserError(
            f"{folder.path} has no checkpoints to go on from, and a new start would replace its "
            "model. Set another run.dir. To train that model further, add "
            f"{shlex.quote(f'model.weights={folder.model}')}."
        )

    has_folds = any(_has_trained(fold) for fold in folds)
    if has_folds or (folder.decisions.exists() and folder.config.exists()):
        configs = migrate.read_configs(folder, request)
        differences = configs.compare(request, 0).differences
        if not differences:
            stored = StoredPlan(folder, configs.resolved(), has_folds and has_start(folder.start))
            return FolderState(stored=stored, seconds_used=used)
        if has_folds:
            _refuse(folder, differences)
    # Nothing can be lost yet, so a failed start may be retried with any request.
    return FolderState()


def create_folder(folder: RunFolder, request: Config, lock: ExitStack) -> None:
    state = open_folder(folder, request, lock)
    if state.finished or state.stored:
        raise UserError(f"Another job has just used {folder.path}. Set another run.dir.")


def store_start(
    folder: RunFolder, state: FolderState, plan: Plan, backbone: Backbone | None
) -> None:
    """Write what the run starts from, or for a resume compare it with what was written."""
    assert backbone
    thaw = plan.config.thaw
    file_phases = phase_configs(thaw, backbone.layout.stages) if thaw.file else []
    if state.stored:
        _refuse(folder, _changed_inputs(folder, plan, file_phases))
        migrate.drop_rival_folds(folder)
    else:
        _claim(folder, plan, file_phases)
        migrate.drop_first_model(folder)  # of a failed start, which may have had other data

    if not (state.stored and state.stored.has_start):
        if head := backbone.architecture.head:
            head.prepare(backbone.module, plan.dataset, plan.task)
        save_start(folder.start, backbone, plan.dataset.classes)


def begin_launch(folder: RunFolder, request: Config, resolved: Config, state: FolderState) -> None:
    """Once the model and any checkpoint have loaded, so that a failed launch changes nothing."""
    launch = {"format_version": FORMAT_VERSION, "cwd": os.getcwd()}
    write_record(folder.identity, read_record(folder.identity) | launch)
    write_config(folder.request, request)
    write_config(folder.config, resolved)
    for outdated in folder.results():
        outdated.unlink(missing_ok=True)
    for path in state.damaged:
        set_aside(path)


def report_finished(folder: RunFolder, request: Config, world: World) -> None:
    """Say that there is nothing to do, or refuse if the images have changed. All ranks call it."""
    try:
        source, update = open_data(request, world, folder)
    except UserError as error:
        # A run stays finished when its images have been put away.
        has_plain_data = not (request.model.update or request.has_no_labels)
        if world.on_main(lambda: _data_paths_exist(request)) and has_plain_data:
            raise UserError(
                f"The run in {folder.path} has finished, and its images have changed since. {error}"
            ) from error
    else:
        # An update stays finished when its old images have been put away, too.
        updated = world.on_main(lambda: migrate.read_summary(folder).get("update", {}))
        if not (update and update.has_old_images != updated["has_old_images"]):
            world.on_main(lambda: _refuse_changed_images(folder, source))
    world.on_main(lambda: _say_finished(folder))


def _asks_for_more(folder: RunFolder, request: Config, summary: dict[str, Any]) -> bool:
    """Whether the request takes a finished run further. Any other change is refused."""
    configs = migrate.read_configs(folder, request)
    differences, is_longer = configs.compare(request, len(summary["phases"]))
    _refuse(folder, differences)

    minutes = request.run.minutes
    has_no_more_time = bool(minutes and minutes <= (configs.plan.run.minutes or 0))
    is_out_of_time = summary["out_of_time"] and has_no_more_time
    max_steps = request.run.max_steps
    is_out_of_steps = max_steps is not None and max_steps <= summary["steps"]
    if (is_longer or summary["steps_left"]) and not (is_out_of_time or is_out_of_steps):
        return True

    for key in _DATA_PATH_KEYS:
        if getattr(request.data, key) != getattr(configs.request.data, key):
            raise UserError(
                f"The run in {folder.path} has finished, with another data.root or "
                "data.labels. Set another run.dir for this data."
            )
    return False


def _has_trained(fold: RunFolder) -> bool:
    return fold.summary.exists() or bool(CheckpointStore(fold.checkpoints).published())


def _would_replace_model(folder: RunFolder, request: Config) -> bool:
    if not migrate.has_first_model(folder):
        return folder.model.exists()
    # That one may go, unless the request starts from it.
    for name in filter(None, (request.model.name, request.model.weights, request.distill.teacher)):
        path = Path(name).expanduser().resolve()
        if path == folder.path.resolve() or path.is_relative_to(folder.model.resolve()):
            return True
    return False


def _claim(folder: RunFolder, plan: Plan, file_phases: Sequence[PhaseConfig]) -> None:
    """Mark the folder as a run's, clear what a failed start has left, and record the inputs."""
    identity = read_record(folder.identity) if folder.identity.exists() else {"id": run_id_or()}
    write_record(folder.identity, identity | {"schedule_file": list(map(asdict, file_phases))})
    folder.decisions.unlink(missing_ok=True)
    shutil.rmtree(folder.folds, ignore_errors=True)

    if plan.update:
        plan.update.parent.copy_to(folder.parent)
    dataset = plan.dataset
    with replacing(folder.relations) as scratch:
        links = dataset.relations.look_alikes._asdict()
        np.savez(scratch, **links, **dataset.inherited.to_arrays())  # type: ignore[arg-type]
    record = {
        "images": dataset.fingerprint(),
        "distill": plan.distillation.digests if plan.distillation else None,
        "listing": listing_of(dataset.source),
    }
    write_record(folder.dataset, record)


def _changed_inputs(folder: RunFolder, plan: Plan, file_phases: Sequence[PhaseConfig]) -> list[str]:
    """A resume may change paths, so the contents behind them are compared."""
    changes = []
    stored_phases = read_record(folder.identity)["schedule_file"]
    if [PhaseConfig(**phase) for phase in stored_phases] != list(file_phases):
        changes.append("the contents of thaw.file")
    record = read_record(folder.dataset)
    changes += plan.dataset.differences(record["images"])
    if plan.distillation:
        for key, digest in plan.distillation.digests.items():
            if record["distill"][key] != digest:
                changes.append(f"the contents of distill.{key}")
    return changes


def _data_paths_exist(request: Config) -> bool:
    paths = [path for path in (request.data.root, request.data.labels) if path]
    return bool(paths) and all(Path(path).expanduser().exists() for path in paths)


def _refuse_changed_images(folder: RunFolder, source: Source) -> None:
    fingerprint = read_record(folder.dataset)["images"]
    changes = changes_since(fingerprint, migrate.stored_listing(folder), source)
    if changes:
        raise UserError(
            f"The run in {folder.path} has finished, and its images have changed since:"
            f"{listing(changes)}\nSet another run.dir to train on them."
        )


def _say_finished(folder: RunFolder) -> None:
    message = "Nothing was changed."
    if not folder.report.exists():  # a kill or a full disk came between the summary and the report
        write_run_report(folder)
        message = f"Wrote its missing report: {folder.report}"
    summary = migrate.read_summary(folder)
    if summary["steps_left"] and summary["out_of_time"]:
        message += " To go on with its schedule, add run.minutes=null."
    elif summary["steps_left"] and "cross_validation" not in summary:
        message += " To go on with its schedule, add run.max_steps=null."
    terminal.say(f"The run in {folder.path} has already finished. {message}")


def _refuse(folder: RunFolder, differences: Sequence[str]) -> None:
    if differences:
        raise UserError(
            f"{folder.path} holds a run with another config or data set:{listing(differences, 20)}"
            "\nSet another run.dir, or resume it with its own settings and images: "
            f"finetune-app resume {shlex.quote(str(folder.path))}"
        )

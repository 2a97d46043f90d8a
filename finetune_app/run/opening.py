"""Rank 0 opens the run folder: for a new run, to resume one, or to find it finished."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import yaml

from finetune_app.checkpoint.store import MANIFEST, CheckpointStore, set_aside
from finetune_app.run.changes import refuse_changes, schedule_file_phases
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import FORMAT_VERSION, read_record, write_record, write_text
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.tracking.wandb_sink import new_run_id
from finetune_app.training.job import Job


@dataclass(frozen=True)
class Opening:
    finished: bool = False
    checkpoint: Path | None = None
    damaged: dict[Path, str] = field(default_factory=dict)

    def warnings(self) -> list[str]:
        return [
            f"Checkpoint {path.name} is damaged ({problem}). Falling back to an earlier one."
            for path, problem in self.damaged.items()
        ]


def open_run(job: Job, folder: RunFolder) -> Opening:
    """Changes nothing."""
    folder.refuse_foreign_files()
    summary = read_record(folder.summary) if folder.summary.exists() else {}
    finished = summary.get("status") == "finished"
    if finished:
        longer = refuse_changes(job, folder, len(summary["phases"]))
        limit = job.config.run.max_steps
        allowed_more = limit is None or limit > summary["steps"]
        if not (allowed_more and (longer or summary["steps_left"])):
            return Opening(finished=True)

    shelf = CheckpointStore(folder.checkpoints, job.config.checkpoint.keep)
    checkpoint, damaged = shelf.newest_sound()
    if checkpoint:
        refuse_changes(job, folder, len(read_record(checkpoint / MANIFEST)["progress"]["phases"]))
    elif finished:
        raise UserError(f"{folder.path} cannot train for longer: its checkpoints are gone.")

    # Without a checkpoint nothing can be lost, so a failed start may be retried with any config.
    return Opening(checkpoint=checkpoint, damaged=damaged)


def claim_run(job: Job, folder: RunFolder, opening: Opening) -> None:
    """The first writes of a launch, once the model and the checkpoint have loaded."""
    run_id = read_record(folder.identity)["id"] if folder.identity.exists() else new_run_id()
    write_record(folder.identity, {"id": run_id, "schedule_file": schedule_file_phases(job)})
    settings = {"format_version": FORMAT_VERSION, **asdict(job.config)}
    write_text(folder.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    if not opening.checkpoint:
        write_record(folder.dataset, {"images": job.dataset.fingerprint()})
    for outdated in (folder.summary, folder.mistakes, folder.report):
        outdated.unlink(missing_ok=True)
    for path in opening.damaged:
        set_aside(path)

"""However a launch ends, write its summary and its report, and close the trackers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from finetune_app.core.errors import Interrupted, explain
from finetune_app.core.files import write_record
from finetune_app.core.hardware import is_out_of_memory
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.inference.card import write_card
from finetune_app.run.memory import can_recover, out_of_memory_message
from finetune_app.run.results import split_scores
from finetune_app.tracking.recorder import Recorder
from finetune_app.train.trainer import Trainer

_PHASE_FIELDS = (
    *("name", "stages", "trainable_parameters"),
    *("first_step", "steps", "seconds", "accuracy", "score"),
)


@contextmanager
def concluding(
    trainer: Trainer, engine_name: str, folder: RunFolder, recorder: Recorder
) -> Iterator[dict[str, Any]]:
    """What the block puts into the dictionary goes into the summary."""
    world = trainer.parts.world
    results: dict[str, Any] = {"test": None, "peak_memory_bytes": None, "error": None}

    def conclude(status: str) -> None:
        if not world.is_main:
            return
        summary = {"status": status, **_summarize(trainer, engine_name), **results}
        try:
            recorder.record("end", trainer.progress.step, status=status, error=results["error"])
            if status == "finished":
                write_card(folder.model, trainer.config, summary)
            write_record(folder.summary, summary)
            write_run_report(folder)
        finally:
            recorder.close(summary)

    try:
        yield results
    except Interrupted:
        conclude("interrupted")
        raise
    except Exception as error:
        out_of_memory = is_out_of_memory(error)
        if out_of_memory and can_recover(trainer.config, world):
            conclude("interrupted")
            raise
        why = out_of_memory_message(trainer.config, world.size) if out_of_memory else explain(error)
        results["error"] = world.announce_failure(why)
        with suppress(OSError):  # a full disk may be the very reason
            conclude("failed")
        raise
    conclude("finished")
    world.barrier()


def write_run_report(folder: RunFolder) -> None:
    from finetune_app.report.page import write_report

    write_report([folder], folder.report)


def _summarize(trainer: Trainer, engine_name: str) -> dict[str, Any]:
    parts, progress, table = trainer.parts, trainer.progress, trainer.state.best_table
    dataset, task, validation = trainer.evaluator.dataset, trainer.evaluator.task, None
    if progress.best and table is not None:
        scores = split_scores(table.numpy(), VALIDATION, dataset, task)
        validation = {"step": progress.best.step, **scores}
    return {
        "model": parts.backbone.architecture.name,
        "task": task.name,
        "select": task.select,
        "metrics": list(task.metrics),
        "engine": engine_name,
        "world_size": parts.world.size,
        "precision": parts.precision,
        "steps": progress.step,
        "steps_left": trainer.schedule.steps_left(progress),
        "seconds": sum(record.seconds for record in progress.phases),
        "out_of_time": trainer.time_is_up,
        "searched": trainer.config.thaw.planner == "auto",
        "classes": list(dataset.classes),
        "train_samples": len(dataset.splits[TRAIN]),
        "phases": [{key: vars(record)[key] for key in _PHASE_FIELDS} for record in progress.phases],
        "validation": validation,
    }

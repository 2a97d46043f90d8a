"""However a launch ends, write its summary and its report, and close the trackers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from finetune_app.core.config import DEFAULT_BATCH_SIZE, Config
from finetune_app.core.errors import Interrupted, counted, explain
from finetune_app.core.files import write_record
from finetune_app.core.hardware import is_out_of_memory
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.inference.card import write_card
from finetune_app.run.results import split_scores
from finetune_app.run.update import scores_apart
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.trainer import Trainer

_PHASE_FIELDS = (
    "name",
    "stages",
    "trainable_parameters",
    "first_step",
    "steps",
    "seconds",
    "accuracy",
    "score",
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
        if "update" in summary:
            summary["update"] |= scores_apart(summary)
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
        if not is_out_of_memory(error):
            message = explain(error)
        elif can_recover(trainer.config, world):
            conclude("interrupted")
            raise
        else:
            message = out_of_memory_message(trainer.config, world.size)
        results["error"] = world.announce_failure(message)
        with suppress(OSError):  # a full disk may be the very reason
            conclude("failed")
        raise
    conclude("finished")
    world.barrier()


def write_run_report(folder: RunFolder) -> None:
    from finetune_app.report.page import write_report  # slow to import

    write_report([folder], folder.report)


def can_recover(config: Config, world: World) -> bool:
    """From running out of memory. Other ranks would be left in a collective, and a CPU's memory
    runs out by a kill."""
    return world.size == 1 and world.device.type != "cpu" and _can_halve_passes(config, world.size)


def out_of_memory_message(config: Config, ranks: int) -> str:
    cures = []
    if _can_halve_passes(config, ranks):
        cures.append(f"train.accumulate={2 * config.train.accumulate}")
    if not config.engine.activation_checkpointing:
        cures.append("engine.activation_checkpointing=true")
    cures.append(
        f"engine=fsdp2 wrap=blocks engine.keep_frozen=false on over {counted(ranks, 'rank')}"
    )
    if not config.engine.cpu_offload:
        cures.append("on a GPU, engine=fsdp2 engine.cpu_offload=true")
    return (
        f"Out of memory. The run resumes with any of these: {'; '.join(cures)}. A new run can "
        "also use thaw=lora, a smaller data.image_size or a smaller model. `finetune-app plan` "
        "estimates each phase's memory."
    )


def _can_halve_passes(config: Config, ranks: int) -> bool:
    """BatchNorm needs two images in a pass."""
    batch_size = config.data.batch_size or DEFAULT_BATCH_SIZE
    return batch_size >= 4 * config.train.accumulate * ranks


def _summarize(trainer: Trainer, engine_name: str) -> dict[str, Any]:
    parts = trainer.parts
    progress = trainer.progress
    dataset = parts.evaluator.dataset
    task = parts.evaluator.task
    reduced = trainer.state.best_validation
    validation = None
    if progress.best and reduced is not None:
        scored = parts.evaluator.validation_with(reduced=reduced)
        validation = {"step": progress.best.step, **split_scores(task, scored, dataset, VALIDATION)}
        if gone := parts.evaluator.gone:
            validation["learned_before"] += int(gone.stored.held_out.was_learned.sum())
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
        "seconds": progress.seconds,
        "out_of_time": trainer.time_is_up,
        "searched": trainer.config.thaw.planner == "auto",
        "classes": list(dataset.classes),
        "train_samples": len(dataset.splits[TRAIN]),
        "phases": [{key: vars(phase)[key] for key in _PHASE_FIELDS} for phase in progress.phases],
        "validation": validation,
    }

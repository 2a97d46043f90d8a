"""One launch of a run. All ranks go through it together.

request -> samples -> plan -> training -> model folder -> review and report
"""

import gc
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from finetune_app.core import hardware, terminal
from finetune_app.core.cache import naming_cache_errors
from finetune_app.core.config import Config
from finetune_app.core.config.stored import write_found_config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import TrainingError, UserError
from finetune_app.core.files import FORMAT_VERSION
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.world import World
from finetune_app.data.samples import VALIDATION
from finetune_app.engines.strategy import choose_strategy
from finetune_app.run import ending, opening, parents, preview, results
from finetune_app.run.assemble import Setup, Trackers, assemble_trainer, set_up
from finetune_app.run.folds import CrossValidation
from finetune_app.run.model_writer import ModelWriter
from finetune_app.run.opening import FolderState
from finetune_app.run.plan import Launch, open_data, resolve
from finetune_app.run.results import OutOfFold
from finetune_app.run.review import review_run
from finetune_app.tracking.recorder import Recorder
from finetune_app.training.best_model import BestModel
from finetune_app.training.checkpoint import StartingPoint, load_checkpoint
from finetune_app.training.planner import BEFORE_THE_MODEL, DecisionLog
from finetune_app.training.trainer import Trainer

_REFITTED = (
    "The head was fitted once more, with the validation images added. Validation scores are from "
    "before that, so they are still of unseen images."
)


def run_training(request: Config, world: World, started: float | None = None) -> None:
    """`request.run.dir` must name the same folder on every rank. `started` is a Unix time.

    Where a GPU runs out of memory, the run resumes with each batch in twice as many passes.
    """
    folder = RunFolder(Path(str(request.run.dir)).expanduser())
    while True:
        try:
            with naming_cache_errors(request.cache.dir):
                _launch(request, folder, world, started or time.time())
            return
        except Exception as error:
            if not hardware.is_out_of_memory(error):
                raise
            has_begun = folder.events.exists()  # smaller passes help only in training
            if not (has_begun and ending.can_recover(request, world)):
                raise UserError(ending.out_of_memory_message(request, world.size)) from error
        gc.collect()  # here, since the error held on to the model
        started = None
        passes = 2 * request.train.accumulate
        request = request.with_values({"train.accumulate": passes})
        terminal.say(f"Warning: out of memory. Going on with train.accumulate={passes}.")


def _launch(request: Config, folder: RunFolder, world: World, started: float) -> None:
    deadline = Deadline(request.run.minutes, started)
    deadline.startup_seconds = world.on_main(time.process_time)  # all ranks must plan alike
    with ExitStack() as lock:
        exists = world.on_main(folder.path.exists)
        state = FolderState()
        if exists:
            state = world.on_main(lambda: opening.open_folder(folder, request, lock))
        if state.finished:
            opening.report_finished(folder, request, world)
            return
        deadline.used_before = state.seconds_used

        strategy = choose_strategy(request, world)
        hardware.tune(world, request.run.threads)
        source, update = open_data(request, world, folder if state.stored else None, deadline)
        launch = Launch(world, world.size, strategy, deadline, state.stored, update=update)
        plan, backbone = resolve(request, source, launch)

        # A new folder is made only once there is a model to put into it.
        if not exists:
            world.on_main(lambda: opening.create_folder(folder, request, lock))
        world.on_main(lambda: opening.store_start(folder, state, plan, backbone))
        backbone = None  # it is in rank 0's own memory, and all ranks now map the stored one
        folder.require_visible()

        with world.deferring_signals():
            _train(request, set_up(plan, folder, launch), folder, state)


def _train(request: Config, setup: Setup, folder: RunFolder, state: FolderState) -> None:
    plan = setup.plan
    world = setup.launch.world
    trackers = Trackers(plan.config, folder, world)
    folds = CrossValidation(setup, folder, trackers) if plan.config.data.folds else None
    start = load_checkpoint(state.checkpoint, setup.engine, world)
    world.on_main(lambda: opening.begin_launch(folder, request, plan.config, state))
    decisions = DecisionLog(folder.decisions, world)
    decisions.add(BEFORE_THE_MODEL, plan.decisions)

    if world.is_main:
        preview.show_data(plan.dataset)
        terminal.say(f"The run folder is {folder.path}.")
    recorder = trackers.run_recorder()
    _record_start(recorder, setup, start, state, decisions)

    trainer = assemble_trainer(setup, start.state, folder, recorder, decisions)
    writer = ModelWriter(plan, trainer, folder)
    with ending.concluding(trainer, setup.launch.strategy.name, folder, recorder) as summary:
        out_of_fold = folds.run(trainer) if folds else None
        try:
            for _checkpoint in trainer.train(start.optimizer):
                writer.write_if_new()
        except TrainingError:
            writer.write_if_new()
            raise
        summary |= _finish(setup, trainer, writer, folder, out_of_fold)


def _record_start(
    recorder: Recorder,
    setup: Setup,
    start: StartingPoint,
    state: FolderState,
    decisions: DecisionLog,
) -> None:
    launch = setup.launch
    step = start.state.progress.step
    recorder.record(
        "resume" if state.checkpoint else "start",
        step,
        format_version=FORMAT_VERSION,
        checkpoint_events=start.events,
        engine=launch.strategy.name,
        world_size=launch.world.size,
        device=launch.world.device.type,
        precision=setup.precision,
        seconds_used=launch.deadline.seconds_used(),
    )
    for note in preview.notes_for(setup.plan, setup.backbone):
        recorder.record("note", step, message=note)
    warnings = preview.warnings_for(setup.plan, setup.backbone, setup.schedule, launch.world)
    for warning in warnings + state.warnings():
        recorder.record("warning", step, message=warning)
    if not state.checkpoint:
        for decision in decisions.made.get(BEFORE_THE_MODEL, []):
            recorder.record("decision", step, **decision.event_fields())


def _finish(
    setup: Setup,
    trainer: Trainer,
    writer: ModelWriter,
    folder: RunFolder,
    out_of_fold: OutOfFold | None,
) -> dict[str, Any]:
    """Score, calibrate and ship the best model, and review it. Returns fields for the summary."""
    plan = setup.plan
    world = setup.launch.world
    best = BestModel(trainer)
    refit = results.wants_refit(setup, best)
    if refit:
        writer.write_if_new()
    world.on_main(lambda: parents.keep_before_refit(folder, refit))

    if out_of_fold:
        summary, novelty, features = results.score_with_folds(best, out_of_fold, setup, folder)
        summary["seconds"] += trainer.progress.seconds
    elif len(plan.dataset.splits[VALIDATION]):
        summary, novelty, features = results.score_with_validation(best, refit, setup, folder)
    else:
        summary, novelty, features = results.score_without_validation(best, setup, folder)
    if plan.update:
        summary["update"] = plan.update.summary()
    if refit:
        trainer.events.record("note", message=_REFITTED)
    writer.write_final(novelty, features, refit)

    if trainer.decisions.made and world.is_main:
        is_cut_short = trainer.schedule.steps_left(trainer.progress) > 0
        max_steps = trainer.progress.step if is_cut_short else None
        config = plan.config.with_values({"train.refit": refit})
        write_found_config(folder.schedule, config, trainer.schedule.phase_configs, max_steps)
    summary["peak_memory_bytes"] = max(world.gather(hardware.peak_memory_bytes(world.device)))
    if distillation := plan.distillation:
        summary["distillation"] = world.on_main(lambda: distillation.summary(folder.model))
    review_run(best, setup, folder, out_of_fold.predictions if out_of_fold else None)
    return summary

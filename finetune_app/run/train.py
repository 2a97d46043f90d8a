"""One launch of a run, from its config to its report."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from finetune_app.checkpoint.contents import load_checkpoint
from finetune_app.checkpoint.decisions import BEFORE_THE_MODEL, DecisionLog
from finetune_app.checkpoint.state import RunState
from finetune_app.config import Config
from finetune_app.config.resuming import write_found_config
from finetune_app.data.preprocessing import Preprocessing
from finetune_app.data.samples import Source
from finetune_app.engines.engine import Engine
from finetune_app.engines.strategy import Strategy, choose_strategy
from finetune_app.models.backbone import Backbone
from finetune_app.models.build import download_weights
from finetune_app.models.start import has_start, load_start, save_start
from finetune_app.run import opening, prepare
from finetune_app.run.assemble import assemble_trainer
from finetune_app.run.ending import concluding, write_run_report
from finetune_app.run.memory import explaining_out_of_memory
from finetune_app.run.opening import FolderState
from finetune_app.run.overview import show_data
from finetune_app.run.prepare import Job
from finetune_app.run.race import Race
from finetune_app.run.results import score_best_model
from finetune_app.run.review import review_run
from finetune_app.runtime import hardware, terminal
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import TrainingError, UserError
from finetune_app.runtime.files import FORMAT_VERSION, read_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.thaw.planner import Decision
from finetune_app.tracking.console import ConsoleSink
from finetune_app.tracking.recorder import Recorder, Sink
from finetune_app.tracking.wandb_sink import WandbSink
from finetune_app.training.best_model import BestModel
from finetune_app.training.trainer import Trainer


def run_training(config: Config, world: World, started: float | None = None) -> None:
    """`config.run.dir` must name the same folder on every rank. `started` is a Unix time."""
    budget = Budget(config.run.minutes, started or time.time())
    budget.startup_seconds = world.on_main(time.process_time)  # all ranks must plan alike
    folder = RunFolder(Path(str(config.run.dir)).expanduser())
    with ExitStack() as stack, explaining_out_of_memory(config, world.size):

        def lock_and_inspect() -> FolderState:
            stack.enter_context(folder.locked())
            return opening.inspect_folder(folder, config)

        def lock_new_folder() -> None:
            found = lock_and_inspect()
            if found.finished or found.continues:
                raise UserError(f"Another job has just used {folder.path}. Set another run.dir.")

        # A new folder is made only once the config and the data have passed their checks.
        exists = world.on_main(folder.path.exists)
        found = world.on_main(lock_and_inspect) if exists else FolderState(config)
        if found.finished:
            world.on_main(lambda: _say_finished(folder))
            return
        budget.used_before = found.seconds_used
        launch = _Launch(folder, found, budget, world)
        job = launch.prepare(before_writing=(lambda: None) if exists else lock_new_folder)
        with world.deferring_signals():
            launch.train(job)


def _say_finished(folder: RunFolder) -> None:
    changed = "Nothing was changed."
    if not folder.report.exists():  # a kill or a full disk came between the summary and the report
        write_run_report(folder)
        changed = f"Wrote its missing report: {folder.report}"
    summary = read_record(folder.summary)
    if summary["steps_left"]:
        limit = "run.minutes" if summary.get("out_of_time") else "run.max_steps"
        changed += f" To go on with its schedule, add {limit}=null."
    terminal.say(f"The run in {folder.path} has already finished. {changed}")


class _Launch:
    """Rank 0 alone builds the model and stores its starting weights. All ranks then map those."""

    def __init__(self, folder: RunFolder, found: FolderState, budget: Budget, world: World) -> None:
        self._folder, self._found, self._budget, self._world = folder, found, budget, world
        self._config = config = found.config
        self._strategy: Strategy = choose_strategy(config, world)
        hardware.tune(world, config.run.threads)
        self._precision = hardware.choose_precision(config.precision, world)
        self._backbone: Backbone | None = None
        self._first_decisions: list[Decision] = []

    def prepare(self, before_writing: Callable[[], None]) -> Job:
        config, folder, world = self._config, self._folder, self._world
        source = prepare.open_labelled_source(config, world)
        if config.needs_race:
            self._first_decisions, dropped, chosen = world.on_main(lambda: self._race(source))
            config.model, config.data, config.augment = chosen.model, chosen.data, chosen.augment
            source.warnings.extend(dropped)
        # As for a huge model, until the size is known: the heap would keep gaps as large as it.
        hardware.tune_allocator(sys.maxsize)
        stored = world.on_main(lambda: bool(self._found.checkpoint) and has_start(folder.start))
        given = world.on_main(lambda: self._open_backbone(source.classes, stored))
        job = prepare.load_job(config, source, given, world)

        def write() -> None:
            assert self._backbone
            prepare.check_batch(job, self._backbone, world.size)
            from_file = prepare.file_phases(config.thaw, self._backbone)
            before_writing()
            if self._found.continues:
                opening.refuse_changed_inputs(folder, job.dataset, from_file)
            else:
                opening.claim_folder(folder, job.dataset, from_file)
            if not stored:
                save_start(folder.start, self._backbone, source.classes)
                self._backbone = None  # it may be in this rank's own memory

        world.on_main(write)
        folder.require_visible()
        return job

    def _race(self, source: Source) -> tuple[list[Decision], list[str], Config]:
        race = Race(self._config, source, self._budget, self._precision, self._world)
        return race.run(), race.warnings, self._config

    def _open_backbone(self, classes: Sequence[str], stored: bool) -> Preprocessing:
        if stored:
            self._backbone = load_start(self._folder.start, self._config.model)
        else:
            if self._budget.minutes:
                with self._budget.paused():
                    download_weights(self._config.model)
            self._backbone = prepare.new_backbone(self._config, classes)
        prepare.resolve_schedule(self._config, self._backbone, self._strategy)
        return self._backbone.preprocessing

    def train(self, job: Job) -> None:
        config, folder, found, world = self._config, self._folder, self._found, self._world
        # Rank 0 did the downloads, and the nodes' clocks need not agree.
        elapsed = world.on_main(lambda: time.time() - self._budget.started)
        self._budget.started = time.time() - elapsed
        backbone = self._backbone or load_start(folder.start, config.model)
        schedule = prepare.laid_out(prepare.resolve_schedule(config, backbone, self._strategy), job)
        hardware.tune_allocator(sum(sum(s.parameters.values()) for s in schedule.stages))
        engine = Engine(
            backbone.module, backbone.layout, self._strategy, config, world, self._precision
        )
        state, optimizer, events = RunState(), None, 0
        if found.checkpoint:
            state, optimizer, events = load_checkpoint(found.checkpoint, engine, world)
        world.on_main(lambda: opening.begin_launch(folder, config, found))
        decisions = DecisionLog(folder.decisions, world)
        decisions.add(BEFORE_THE_MODEL, self._first_decisions)

        recorder, step = self._open_recorder(job), state.progress.step
        recorder.record(
            "resume" if found.checkpoint else "start",
            step,
            format_version=FORMAT_VERSION,
            checkpoint_events=events,
            engine=self._strategy.name,
            world_size=world.size,
            device=world.device.type,
            precision=self._precision,
            seconds_used=self._budget.seconds_used(),
        )
        for note in prepare.notes_for(job, backbone):
            recorder.record("note", step, message=note)
        for warning in prepare.warnings_for(job, backbone, schedule, world) + found.warnings():
            recorder.record("warning", step, message=warning)
        for decision in [] if found.checkpoint else decisions.made.get(BEFORE_THE_MODEL, []):
            recorder.record("decision", step, **decision.event_fields())

        trainer = assemble_trainer(
            *(job, backbone, schedule, engine, state, self._precision),
            *(folder, recorder, decisions, self._budget, world),
        )
        with concluding(trainer, self._strategy.name, folder, recorder) as results:
            try:
                trainer.run(optimizer)
            except TrainingError:
                trainer.checkpointer.publish_best()
                raise
            results |= self._finish(trainer, job, backbone)

    def _finish(self, trainer: Trainer, job: Job, backbone: Backbone) -> dict[str, Any]:
        folder, world = self._folder, self._world
        if not trainer.progress.best:
            raise TrainingError("No validation had a finite loss, so there is no model to keep.")
        cuts, head = trainer.trunk_planner.cuts, backbone.probe.head[-1]
        best = BestModel(trainer.state, trainer.evaluator, trainer.trunk, cuts, head)
        results = score_best_model(best, job.dataset, job.task, folder, world)
        trainer.checkpointer.publish_best(again=True)  # now with its calibration
        if trainer.decisions.made and world.is_main:
            last = trainer.progress.step if trainer.schedule.steps_left(trainer.progress) else None
            write_found_config(folder.schedule, self._config, trainer.schedule.phase_configs, last)
        peak = max(world.gather(hardware.peak_memory_bytes(world.device)))
        review_run(best, job.dataset, job.task, job.config, folder, self._budget, world)
        return results | {"peak_memory_bytes": peak}

    def _open_recorder(self, job: Job) -> Recorder:
        folder, config = self._folder, self._config
        if not self._world.is_main:
            return Recorder()
        show_data(job.dataset, job.task.label_kind)
        terminal.say(f"Run folder: {folder.path}")
        sinks: list[Sink] = [ConsoleSink(folder)]
        if config.tracker.name == "wandb":
            run_id = read_record(folder.identity)["id"]
            sinks.insert(0, WandbSink(config.tracker, folder, run_id, asdict(config)))
        return Recorder(folder, sinks)

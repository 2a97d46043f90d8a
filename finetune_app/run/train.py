"""One launch of a run.

request -> samples -> search -> plan -> training -> model folder -> review, report
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from finetune_app.core import hardware, terminal
from finetune_app.core.config import Config
from finetune_app.core.config.stored import write_found_config
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import TrainingError, UserError
from finetune_app.core.files import FORMAT_VERSION, read_record
from finetune_app.core.migrate import drop_first_model, drop_rival_folds
from finetune_app.core.run_folder import RunFolder
from finetune_app.core.secrets import hidden
from finetune_app.core.world import World
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.look_alikes import Earlier
from finetune_app.data.samples import Source
from finetune_app.engines.engine import Engine
from finetune_app.engines.strategy import Strategy, choose_strategy
from finetune_app.models.backbone import Backbone, has_start, load_start, save_start
from finetune_app.models.build import download_weights, new_backbone
from finetune_app.run import opening, parents, prepare
from finetune_app.run.assemble import Setup, assemble_trainer
from finetune_app.run.distilling import with_teacher
from finetune_app.run.ending import concluding, write_run_report
from finetune_app.run.folds import CrossValidation, OutOfFold
from finetune_app.run.memory import recovering_from_out_of_memory
from finetune_app.run.opening import FolderState
from finetune_app.run.overview import show_data
from finetune_app.run.plan import choose
from finetune_app.run.prepare import Job
from finetune_app.run.results import PixelStatistics, best_model, score_best_model
from finetune_app.run.review import review_run
from finetune_app.tracking.console import ConsoleSink, FoldConsoleSink
from finetune_app.tracking.recorder import Recorder, Sink
from finetune_app.tracking.wandb_sink import WandbSink
from finetune_app.train.checkpoint import RunState, load_checkpoint
from finetune_app.train.head_fit import prime_patch_head
from finetune_app.train.planner import BEFORE_THE_MODEL, Decision, DecisionLog
from finetune_app.train.trainer import Trainer
from finetune_app.train.trunk_plan import CutFinder

_REFITTED = (
    "The shipped head has also learned from the validation images. Their scores and the "
    "calibration are of a head fitted in the same way without them. Test scores are of the shipped "
    "model."
)


@recovering_from_out_of_memory
def run_training(request: Config, world: World, started: float | None = None) -> None:
    """`request.run.dir` must name the same folder on every rank. `started` is a Unix time."""
    budget = Deadline(request.run.minutes, started or time.time())
    budget.startup_seconds = world.on_main(time.process_time)  # all ranks must plan alike
    folder = RunFolder(Path(str(request.run.dir)).expanduser())
    with ExitStack() as stack:

        def lock_and_inspect() -> FolderState:
            stack.enter_context(folder.locked())
            return opening.inspect_folder(folder, request)

        @cache
        def lock_if_new() -> None:
            found = FolderState() if exists else lock_and_inspect()
            if found.finished or found.continues:
                raise UserError(f"Another job has just used {folder.path}. Set another run.dir.")

        # A new folder is made only once there is a model to put into it.
        exists = world.on_main(folder.path.exists)
        found = world.on_main(lock_and_inspect) if exists else FolderState()
        if found.finished:
            _refuse_changed_images(request, folder, world)
            world.on_main(lambda: _say_finished(folder))
            return
        budget.used_before = found.seconds_used
        launch = _Launch(request, folder, found, budget, world)

        source = prepare.open_labelled_source(request, world)
        values = found.resolved if found.continues else launch.choose(source, lock_if_new)
        job = launch.plan(request.with_values(values), source)
        launch.store_start(job, lock_if_new)
        with world.deferring_signals():
            launch.train(job)


def _refuse_changed_images(request: Config, folder: RunFolder, world: World) -> None:
    try:
        source = prepare.open_labelled_source(request, world)
    except UserError as error:
        places = filter(None, (request.data.root, request.data.labels))
        are_there = world.on_main(lambda: [Path(place).expanduser().exists() for place in places])
        if not are_there or not all(are_there):
            return  # a run stays finished when its images have been put away
        raise UserError(
            f"The run in {folder.path} has finished, and its images have changed since. {error}"
        ) from error
    world.on_main(lambda: opening.refuse_changed_images(folder, source))


def _say_finished(folder: RunFolder) -> None:
    changed = "Nothing was changed."
    if not folder.report.exists():  # a kill or a full disk came between the summary and the report
        write_run_report(folder)
        changed = f"Wrote its missing report: {folder.report}"
    summary = read_record(folder.summary)
    if summary["steps_left"] and (summary.get("out_of_time") or "cross_validation" not in summary):
        limit = "run.minutes" if summary.get("out_of_time") else "run.max_steps"
        changed += f" To go on with its schedule, add {limit}=null."
    terminal.say(f"The run in {folder.path} has already finished. {changed}")


class _Launch:
    """Rank 0 alone builds the model and stores its starting weights. All ranks then map those."""

    def __init__(
        self, request: Config, folder: RunFolder, found: FolderState, budget: Deadline, world: World
    ) -> None:
        self._request, self._folder, self._found = request, folder, found
        self._budget, self._world = budget, world
        self._strategy: Strategy = choose_strategy(request, world)
        hardware.tune(world, request.run.threads)
        has_trained = bool(found.checkpoint or found.has_folds)
        self._has_start = world.on_main(lambda: has_trained and has_start(folder.start))
        self._backbone: Backbone | None = None
        self._first_decisions: list[Decision] = []
        self._wandb: WandbSink | None = None

    def choose(self, source: Source, before_writing: Callable[[], None]) -> dict[str, Any]:
        choices = choose(self._request, source, self._budget, self._world)
        self._first_decisions = choices.decisions
        return choices.values

    def plan(self, config: Config, source: Source) -> Job:
        """Resolve the keys that follow from the backbone, and then those from the data."""
        world, continues = self._world, self._found.continues
        # As for a huge model, until the size is known: the heap would keep gaps as large as it.
        hardware.tune_allocator(sys.maxsize)
        job = self._load_job(config, source)
        if not continues:
            values = world.on_main(lambda: parents.before_refit(config, job.dataset))
            if values:
                job = self._load_job(config.with_values(values), source)
                job.dataset.notes.extend(map(parents.BEFORE_REFIT.format, values))
        request = None if continues else self._request
        return with_teacher(job, self._budget, world, self._first_decisions, request)

    def _load_job(self, config: Config, source: Source) -> Job:
        folder, world = self._folder, self._world
        source = replace(source, notes=list(source.notes), warnings=list(source.warnings))
        config, given = world.on_main(lambda: self._open_backbone(config, source.classes))
        hardware.tune_allocator(world.on_main(self._count_parameters))
        with self._budget.paused():
            weights = prepare.look_alike_weights(config, source, world)
        if self._found.continues:
            earlier = world.on_main(lambda: opening.read_earlier(folder, config, source))
        else:
            earlier = Earlier(world.on_main(lambda: parents.seen_by_parents(config)))
        return prepare.load_job(config, source, given, world, weights=weights, earlier=earlier)

    def _open_backbone(
        self, config: Config, classes: Sequence[str]
    ) -> tuple[Config, Preprocessing]:
        if self._has_start:
            self._backbone = load_start(self._folder.start, config.model)
        else:
            if self._budget.minutes:
                with self._budget.paused():
                    download_weights(config.model)
            self._backbone = new_backbone(config, classes)
        config = config.with_values(prepare.backbone_values(config, self._backbone))
        prepare.build_schedule(config, self._backbone, self._strategy)  # for its checks
        return config, self._backbone.preprocessing

    def _count_parameters(self) -> int:
        assert self._backbone
        return sum(parameter.numel() for parameter in self._backbone.module.parameters())

    def store_start(self, job: Job, before_writing: Callable[[], None]) -> None:
        folder = self._folder

        def write() -> None:
            assert self._backbone
            prepare.check_batch(job, self._backbone, self._world.size)
            from_file = prepare.file_phases(job.config.thaw, self._backbone)
            before_writing()
            if self._found.continues:
                opening.refuse_changed_inputs(folder, job.dataset, from_file, job.lesson)
                drop_rival_folds(folder)
            else:
                opening.claim_folder(folder, job.dataset, from_file, job.lesson)
            drop_first_model(folder)
            if not self._has_start:
                prime_patch_head(self._backbone, job.dataset, job.task)
                save_start(folder.start, self._backbone, job.dataset.classes)
                self._backbone = None  # it may be in this rank's own memory

        self._world.on_main(write)
        folder.require_visible()

    def set_up(self, job: Job) -> Setup:
        config, folder, world = job.config, self._folder, self._world
        # Rank 0 did the downloads, and the nodes' clocks need not agree.
        elapsed = world.on_main(lambda: time.time() - self._budget.started)
        self._budget.started = time.time() - elapsed
        backbone = self._backbone or load_start(folder.start, config.model)
        schedule = prepare.laid_out(prepare.build_schedule(config, backbone, self._strategy), job)
        hardware.tune_allocator(sum(sum(s.parameters.values()) for s in schedule.stages))
        side = min(job.dataset.preprocessing.input_size)
        precision = hardware.choose_precision(config.precision, world, side)
        engine = Engine(backbone.module, backbone.layout, self._strategy, config, world, precision)
        cuts = CutFinder(backbone.module, backbone.layout.stages, backbone.probe)
        return Setup(job, backbone, schedule, engine, precision, cuts, PixelStatistics(job.dataset))

    def train(self, job: Job) -> None:
        config, folder, found, world = job.config, self._folder, self._found, self._world
        setup, folds = self.set_up(job), None
        backbone, schedule, engine, precision = (
            setup.backbone,
            setup.schedule,
            setup.engine,
            setup.precision,
        )
        if config.data.folds:
            folds = CrossValidation(setup, folder, self._fold_recorder, self._budget, world)
        state, optimizer, events = RunState(), None, 0
        if found.checkpoint:
            state, optimizer, events = load_checkpoint(found.checkpoint, engine, world)
        world.on_main(lambda: opening.begin_launch(folder, self._request, config, found))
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
            precision=precision,
            seconds_used=self._budget.seconds_used(),
        )
        for note in prepare.notes_for(job, backbone):
            recorder.record("note", step, message=note)
        for warning in prepare.warnings_for(job, backbone, schedule, world) + found.warnings():
            recorder.record("warning", step, message=warning)
        for decision in [] if found.checkpoint else decisions.made.get(BEFORE_THE_MODEL, []):
            recorder.record("decision", step, **decision.event_fields())

        trainer = assemble_trainer(setup, state, folder, recorder, decisions, self._budget, world)
        with concluding(trainer, self._strategy.name, folder, recorder) as results:
            held_out = folds.run(trainer) if folds else None
            try:
                trainer.run(optimizer)
            except TrainingError:
                trainer.checkpointer.publish_best()
                raise
            results |= self._finish(trainer, setup, held_out)

    def _finish(self, trainer: Trainer, setup: Setup, held_out: OutOfFold | None) -> dict[str, Any]:
        job, folder, world, best = setup.job, self._folder, self._world, best_model(trainer)
        refit = prepare.wants_refit(job, setup.backbone, best.has_fitted_head)
        if refit:
            trainer.checkpointer.publish_best()
        world.on_main(lambda: parents.keep_before_refit(folder, refit))
        if held_out:
            results = held_out.score(best, setup, folder)
        else:
            results = score_best_model(best, job.config.run, folder, refit)
        if refit:
            trainer.events.record("note", message=_REFITTED)
        trainer.checkpointer.publish_best(final=True)  # now with its calibration
        if trainer.decisions.made and world.is_main:
            last = trainer.progress.step if trainer.schedule.steps_left(trainer.progress) else None
            plan = job.config.with_values({"train.refit": str(refit).lower()})
            write_found_config(folder.schedule, plan, trainer.schedule.phase_configs, last)
        peak = max(world.gather(hardware.peak_memory_bytes(world.device)))
        if lesson := job.lesson:
            results["distillation"] = world.on_main(lambda: lesson.summary(folder.model))
        known = held_out.of_training_split(job.dataset) if held_out else None
        review_run(best, job.dataset, job.task, job.config, folder, self._budget, world, known)
        return results | {"peak_memory_bytes": peak}

    def _open_recorder(self, job: Job) -> Recorder:
        folder, config = self._folder, job.config
        if not self._world.is_main:
            return Recorder()
        show_data(job.dataset)
        terminal.say(f"Run folder: {folder.path}")
        sinks: list[Sink] = [ConsoleSink(folder)]
        if config.tracker.name == "wandb":
            run_id = read_record(folder.identity)["id"]
            settings, has_folds = hidden(asdict(config)), bool(config.data.folds)
            self._wandb = WandbSink(config.tracker, folder, run_id, settings, has_folds)
            sinks.insert(0, self._wandb)
        return Recorder(folder, sinks)

    def _fold_recorder(self, number: int) -> Recorder:
        if not self._world.is_main:
            return Recorder()
        folder = self._folder.fold(number)
        folder.path.mkdir(parents=True, exist_ok=True)
        console = FoldConsoleSink(folder, f"Fold {number} of {self._request.data.folds}")
        return Recorder(folder, [*(self._wandb.fold(number) if self._wandb else []), console])

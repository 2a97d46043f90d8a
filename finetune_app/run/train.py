"""One launch of a run, from its config to its report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from finetune_app.config import Config
from finetune_app.engines.engine import Engine
from finetune_app.engines.strategy import choose_strategy
from finetune_app.models.trunk import TrunkFactory
from finetune_app.run.opening import Opening, claim_run, open_run
from finetune_app.run.prepare import check_batch, prepare_job, show_data, warnings_for
from finetune_app.run.results import confident_mistakes, score_test_split, summarize
from finetune_app.runtime import hardware, terminal
from finetune_app.runtime.errors import Interrupted, TrainingError, explain
from finetune_app.runtime.files import FORMAT_VERSION, read_record, write_record
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.tracking.console import ConsoleSink
from finetune_app.tracking.recorder import Recorder, Sink
from finetune_app.tracking.wandb_sink import WandbSink
from finetune_app.training.checkpoint import load_checkpoint
from finetune_app.training.drift import Drift
from finetune_app.training.job import Job
from finetune_app.training.journal import Journal
from finetune_app.training.loop import Loop
from finetune_app.training.optimizer import PhasedOptimizer
from finetune_app.training.saver import Saver
from finetune_app.training.state import State


def run_training(config: Config, world: World) -> None:
    """`config.run.dir` must name the same folder on every rank."""
    job = prepare_job(config, choose_strategy(config, world), world)
    check_batch(job, world.size)
    folder = RunFolder(Path(str(config.run.dir)).expanduser())
    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(folder.locked()))
        opening = world.on_main(lambda: open_run(job, folder))
        if not opening.finished:
            with world.deferring_signals():
                _train(job, folder, opening)
        elif world.is_main:
            terminal.say(f"The run in {folder.path} has already finished. Nothing was changed.")


def _train(job: Job, folder: RunFolder, opening: Opening) -> None:
    trunks = TrunkFactory(job.backbone.module, job.stages, job.probe)
    engine = Engine(job.backbone.module, job.layout, job.strategy, job.config, job.world)
    state, drift = State(engine, PhasedOptimizer(engine)), Drift(engine.shards, job.stages)
    events = load_checkpoint(job, state, opening.checkpoint)["events"] if opening.checkpoint else 0

    job.world.on_main(lambda: claim_run(job, folder, opening))
    folder.require_visible()

    recorder = _open_recorder(job, folder)
    recorder.record(
        "resume" if opening.checkpoint else "start",
        state.progress.step,
        format_version=FORMAT_VERSION,
        checkpoint_events=events,
        engine=job.strategy.name,
        world_size=job.world.size,
        device=job.world.device.type,
        precision=job.precision,
    )
    for warning in warnings_for(job) + opening.warnings():
        recorder.record("warning", state.progress.step, message=warning)

    saver = Saver(job, state, folder, recorder)
    with _concluding(job, state, folder, recorder) as results:
        try:
            Loop(job, state, trunks, Journal(job, state, recorder, drift), saver).run()
        except TrainingError:
            saver.publish_best()
            raise
        if not state.best_predictions:
            raise TrainingError("No validation had a finite loss, so there is no model to keep.")
        saver.publish_best()
        results["test"] = score_test_split(job, state)
        results["peak_memory_bytes"] = max(
            job.world.gather(hardware.peak_memory_bytes(job.world.device))
        )
        if job.world.is_main:
            mistakes = confident_mistakes(job, state.best_predictions)
            write_record(folder.mistakes, {"mistakes": mistakes})


def _open_recorder(job: Job, folder: RunFolder) -> Recorder:
    if not job.world.is_main:
        return Recorder()
    show_data(job.dataset)
    terminal.say(f"Run folder: {folder.path}")
    sinks: list[Sink] = [ConsoleSink(folder)]
    if job.config.tracker.name == "wandb":
        run_id = read_record(folder.identity)["id"]
        sinks.insert(0, WandbSink(job.config.tracker, folder, run_id, asdict(job.config)))
    return Recorder(folder, sinks)


@contextmanager
def _concluding(
    job: Job, state: State, folder: RunFolder, recorder: Recorder
) -> Iterator[dict[str, Any]]:
    """However the block ends, write the summary and the report, and close the trackers."""
    results: dict[str, Any] = {"test": None, "peak_memory_bytes": None, "error": None}

    def conclude(status: str) -> None:
        if not job.world.is_main:
            return
        from finetune_app.report.page import write_report

        summary = {"status": status, **summarize(job, state), **results}
        try:
            recorder.record("end", state.progress.step, status=status, error=results["error"])
            write_record(folder.summary, summary)
            write_report([folder], folder.report)
        finally:
            recorder.close(summary)

    try:
        yield results
    except Interrupted:
        conclude("interrupted")
        raise
    except Exception as error:
        results["error"] = job.world.announce_failure(explain(error))
        with suppress(OSError):  # a full disk may be the very reason
            conclude("failed")
        raise
    conclude("finished")
    job.world.barrier()

"""One W&B run per run folder, fed from a thread so that W&B can never hold up training.

Under `data.folds` each fold has a run too. The thread logs them in turn, before the folder's own.
"""

import base64
import io
import os
import queue
import shlex
import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from finetune_app.core import terminal
from finetune_app.core.config import TrackerConfig
from finetune_app.core.errors import first_line
from finetune_app.core.files import read_record
from finetune_app.core.run_folder import Event, RunFolder
from finetune_app.tracking.wording import confusion_cells, side_by_side

# A run's events and summary, under the names that W&B shows.


# For each kind of event: its fields, and their names in W&B.
_NAMES = {
    "train": {
        "loss": "train/loss",
        "grad_norm": "train/grad_norm",
        "images_per_second": "train/images_per_second",
        "phase": "phase",
        "trainable_parameters": "trainable_parameters",
    },
    "phase": {
        "index": "phase",
        "name": "phase_start",
        "trainable_parameters": "trainable_parameters",
    },
    "skipped": {"in_a_row": "train/skipped_in_a_row"},
    "audit": {"passed": "audit/passed"},
    "decision": {field: f"decision/{field}" for field in ("question", "choice", "reason")},
}
# Every other number in a validation is a score.
_NOT_SCORES = ("step", "time", "number", "phase", "epoch", "samples", "seconds")
_MOST_ROWS = 10_000  # W&B cuts a run's table there


def event_row(event: Event) -> dict[str, Any]:
    """Empty for an event that W&B does not show."""
    row = {name: event.get(field) for field, name in _NAMES.get(event["event"], {}).items()}
    if event["event"] == "validation":
        scores = (key for key, value in event.items() if isinstance(value, int | float))
        row = {f"validation/{key}": event[key] for key in scores if key not in _NOT_SCORES}
    for field in ("lr", "moved"):
        row |= {f"{field}/{stage}": value for stage, value in event.get(field, {}).items()}
    row.pop("moved/head", None)  # a new head starts as noise
    return row and {"step": event["step"], **row}


def results_row(summary: dict[str, Any], decisions: Sequence[Event]) -> dict[str, Any]:
    row: dict[str, Any] = {"step": summary["steps"]}
    for split, prefix in (("validation", "best"), ("test", "test")):
        if scores := summary[split]:
            found = _split_results(scores, summary["metrics"], summary["classes"])
            row |= {f"{prefix}/{name}": value for name, value in found.items()}
            for column, own in scores.get("outputs", {}).items():
                found = _split_results(own, (), own["classes"])
                row |= {f"{prefix}/{column}/{name}": value for name, value in found.items()}
    if "cross_validation" in summary:  # under a sweep's agent, the folds have no runs of their own
        keys = "fold", "samples", *summary["metrics"]
        folds = summary["cross_validation"]["folds"]
        row["folds"] = _table([{key: fold[key] for key in keys} for fold in folds])
    if "distillation" in summary:
        columns = ("figure", "teacher", "student")
        row["distillation"] = _table(
            [dict(zip(columns, r, strict=True)) for r in side_by_side(summary)]
        )
    if decisions:
        asked = [{key: event[key] for key in ("step", "question", "choice")} for event in decisions]
        pairs = list(zip(asked, decisions, strict=True))
        row["decisions"] = _table([known | {"reason": event["reason"]} for known, event in pairs])
        row["evidence"] = _table([known | r for known, event in pairs for r in event["evidence"]])
    return row


def _split_results(
    scores: dict[str, Any], metrics: Sequence[str], classes: Sequence[str]
) -> dict[str, Any]:
    import wandb

    found = {metric: scores[metric] for metric in metrics}
    for metric, (low, high) in scores.get("interval", {}).items():
        baseline = scores["baseline"][metric]
        found |= {f"{metric}_low": low, f"{metric}_high": high, f"{metric}_baseline": baseline}
    for name, column in (("per_class", "class"), ("per_target", "target")):
        if scores.get(name):
            found[name] = _table([{column: key, **row} for key, row in scores[name].items()])
    if cells := sorted(confusion_cells(scores), key=lambda cell: -cell[2]):
        columns = ("Actual", "Predicted", "nPredictions")
        named = [dict(zip(columns, (classes[a], classes[p], n), strict=True)) for a, p, n in cells]
        found["confusion_matrix"] = wandb.plot_table(
            "wandb/confusion_matrix/v1", _table(named), {column: column for column in columns}
        )
    if "pairs" in scores:
        found["predictions"] = _table(
            [
                {"target": name, "label": label, "predicted": predicted}
                for name, pairs in scores["pairs"].items()
                for label, predicted in pairs
            ]
        )
    return found


def _table(rows: Sequence[dict[str, Any]]) -> Any:
    import wandb

    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(column) for column in columns] for row in rows[:_MOST_ROWS]]
    return wandb.Table(columns, cells, allow_mixed_types=True)


# One W&B run per run folder, fed from a thread so that W&B can never hold up training.
#
# Under `data.folds` each fold has a run too. The thread logs them in turn, before the folder's own.


# A model's upload may take `tracker.timeout` and the time that this pace needs.
_SLOWEST_BYTES_A_SECOND = 250_000
_LAUNCHES = ("start", "resume")


def new_run_id() -> str:
    """A sweep's agent has already chosen the id of its trial."""
    in_sweep = "WANDB_SWEEP_ID" in os.environ
    return (in_sweep and os.environ.get("WANDB_RUN_ID")) or uuid.uuid4().hex[:12]


class _Run:
    """Queues a folder's events, which `work` sends on."""

    def __init__(
        self,
        config: TrackerConfig,
        folder: RunFolder,
        run_id: str,
        settings: dict[str, Any],
        name: str,
    ) -> None:
        self._config, self._folder, self._id, self._settings = config, folder, run_id, settings
        self._name, self._launched = name, False
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._summary: dict[str, Any] = {}
        self._earlier_events = folder.read_events()

    def show(self, event: Event) -> None:
        if event["event"] in _LAUNCHES:
            self._queue_history()
        elif "number" in event:
            self._events.put(event)

    def close(self, summary: dict[str, Any]) -> None:
        if not self._launched:  # a fold that an earlier launch finished
            self._queue_history()
        self._summary = summary
        self._events.put(None)

    def _queue_history(self) -> None:
        """Earlier launches' events go first, so that W&B gets what a kill or an outage lost."""
        self._launched = True
        for earlier in self._folder.history():
            self._events.put(earlier)

    def _model_seconds(self) -> float:
        """The extra time for uploading the model, or 0 if it stays here."""
        if self._summary["status"] != "finished" or not self._config.upload_model:
            return 0
        size = sum(file.stat().st_size for file in self._folder.model.iterdir())
        return size / _SLOWEST_BYTES_A_SECOND

    def work(self, offline: list[str]) -> None:
        """Adds its files to `offline` if they stay here. Once one run's have, so do the next."""
        run = None
        try:
            run = self._open(self._config.offline or bool(offline))
            files = shlex.quote(str(Path(run.dir).parent))
            try:
                self._log(run)
            finally:
                run.finish(exit_code=int(self._summary.get("status") != "finished"))
            if run.offline:
                offline.append(files)
        except Exception as error:  # nothing that goes wrong in tracking may end a run
            retry = f" To upload the rest: wandb sync {files}" if run else ""
            terminal.say(
                f"Warning: W&B stopped ({first_line(error)}). events.jsonl is whole.{retry}"
            )

    def _log(self, run: Any) -> None:
        # W&B drops a row whose step is not past the last, and training steps repeat after a
        # resume. Event numbers only rise, so they are its step, and `step` is the x axis.
        run.define_metric("*", step_metric="step")
        run.log({}, step=0, commit=False)  # until a first row, a resumed run says that it is at 0
        free_step = run.step
        # W&B may be ahead of the folder, as when a fold starts over. It has none of this launch.
        first_missing = min(free_step, len(self._earlier_events))
        # It cannot drop rows either, so it keeps those of the steps that a resume does again.
        sent = {_place(old): old for old in self._earlier_events[:first_missing]}
        resumed = False
        number = 0
        while event := self._events.get():
            number, twin = event["number"], sent.get(_place(event))
            if event["event"] in _LAUNCHES:
                resumed = event["event"] == "resume"
            # Without a checkpoint, the run may have started over with another config.
            redone = twin and (resumed or twin.get("loss") == event.get("loss"))
            if number >= first_missing and not redone and (row := event_row(event)):
                free_step = max(free_step, number)
                run.log(row, step=free_step, commit=True)
                free_step += 1
        run.summary.update({key: self._summary[key] for key in ("status", "steps", "seconds")})
        if self._summary["validation"]:
            decisions = [event for event in self._folder.history() if event["event"] == "decision"]
            results = results_row(self._summary, decisions) | self._images()
            run.log(results, step=max(free_step, number), commit=True)
        if seconds := self._model_seconds():
            self._upload_model(run, self._config.timeout + seconds)

    def _open(self, offline: bool) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        config = self._config
        mode = "offline" if offline else os.environ.get("WANDB_MODE", "online")

        def start(mode: Any) -> Any:
            return wandb.init(
                id=self._id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=self._folder.path,
                name=self._name,
                project=config.project,
                entity=config.entity,
                group=config.group,
                tags=config.tags or None,  # which leaves them to WANDB_TAGS
                config=self._settings,
                settings=wandb.Settings(
                    console="off",
                    x_disable_meta=True,  # the command line may hold a secret
                    init_timeout=config.timeout,
                    finish_timeout=config.timeout,
                    finish_timeout_raises=True,  # its own warning is silenced
                    x_disable_stats=not config.system_metrics,
                    x_disable_machine_info=not config.system_metrics,
                ),
            )

        if mode != "online":
            return start(mode)
        if wandb.login(prompt=False, verify=False):
            try:
                run = start(mode)
                terminal.say(f"W&B: {run.url}")
                return run
            except wandb.Error as error:
                terminal.say(f"Warning: W&B is out of reach ({first_line(error)}). Going offline.")
                wandb.teardown()
        return start("offline")

    def _images(self) -> dict[str, Any]:
        import wandb

        if self._summary["status"] != "finished" or not self._config.upload_images:
            return {}
        images = [
            wandb.Image(
                Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"]))),
                caption=f"{mistake['label']}, predicted {mistake['predicted']}",
            )
            for mistake in read_record(self._folder.mistakes)["mistakes"]
        ]
        return {"best/mistakes": images}

    def _upload_model(self, run: Any, seconds: float) -> None:
        artifact = run.log_artifact(str(self._folder.model), name=f"model-{self._id}", type="model")
        if not run.offline:
            terminal.say("Uploading the model to W&B.")
            try:
                artifact.wait(seconds)
            except Exception as error:
                terminal.say(f"Warning: the model did not reach W&B ({first_line(error)}).")


class WandbSink(_Run):
    def __init__(
        self,
        config: TrackerConfig,
        folder: RunFolder,
        run_id: str,
        settings: dict[str, Any],
        has_folds: bool,
    ) -> None:
        name = os.environ.get("WANDB_NAME") or folder.path.absolute().name
        # Under a sweep's agent, W&B gives every run the trial's id.
        self._logs_folds = has_folds and "WANDB_SWEEP_ID" not in os.environ
        self._folds: queue.SimpleQueue[_Run | None] = queue.SimpleQueue()
        if self._logs_folds:
            config = replace(config, group=config.group or f"{name}-{run_id[:6]}")
        super().__init__(config, folder, run_id, settings, name)
        self._thread = threading.Thread(target=self._work_in_turn, daemon=True)
        self._thread.start()

    def fold(self, number: int) -> list[_Run]:
        """The sink of a fold, if it gets one. Each is closed before the next is asked for."""
        if not self._logs_folds:
            return []
        config = replace(self._config, upload_model=False, upload_images=False)
        folder, settings = self._folder.fold(number), self._settings | {"fold": number}
        run = _Run(config, folder, f"{self._id}-{number}", settings, f"{self._name} fold {number}")
        self._folds.put(run)
        return [run]

    def show(self, event: Event) -> None:
        if event["event"] == "cross_validation":
            self._folds.put(None)
        super().show(event)

    def close(self, summary: dict[str, Any]) -> None:
        self._folds.put(None)
        super().close(summary)
        # Each of starting, uploading and finishing may take the timeout.
        self._thread.join(3 * self._config.timeout + 10 + self._model_seconds())
        if self._thread.is_alive():
            terminal.say("Warning: W&B did not finish in time. events.jsonl is whole.")

    def _work_in_turn(self) -> None:
        offline: list[str] = []
        while self._logs_folds and (fold := self._folds.get()):
            fold.work(offline)
        self.work(offline)
        if offline:
            terminal.say(
                f"W&B ran offline. To upload: wandb login && wandb sync {' '.join(offline)}"
            )


def _place(event: Event) -> tuple[Any, ...]:
    """What an event shares with its repetition after a resume, and with no other."""
    return tuple(
        event.get(key) for key in ("event", "step", "phase", "index", "question", "choice")
    )

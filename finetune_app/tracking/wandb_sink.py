"""One W&B run per run folder, fed from a thread so that W&B can never hold up training.

Under `data.folds` each fold has a run too. The thread logs them in turn, before the folder's own.
wandb is imported only where it is used, so that a run without it does not pay for the import.
"""

import base64
import io
import os
import queue
import shlex
import sys
import threading
import uuid
import zlib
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
from finetune_app.tracking.wording import confusion_cells, distillation_rows

# For each kind of event: its fields, and their names in W&B.
_FIELD_NAMES = {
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
    "decision": {
        "question": "decision/question",
        "choice": "decision/choice",
        "reason": "decision/reason",
    },
}
# Every other number in a validation event is a score.
_NOT_SCORES = ("step", "time", "number", "phase", "epoch", "samples", "seconds")
# What an event shares with its repetition after a resume, and with no other event.
_IDENTITY_FIELDS = ("event", "step", "phase", "index", "question", "choice")
_LAUNCH_EVENTS = ("start", "resume")
# W&B cuts a run's table there.
_MAX_TABLE_ROWS = 10_000
# A model's upload may take `tracker.timeout` and the time that this speed needs.
_MIN_UPLOAD_BYTES_PER_SECOND = 250_000
# W&B refuses a run, or a table, for one name that is too long.
_MAX_NAME_LENGTH = 128
_MAX_TAG_LENGTH = 64  # of an id too
_TABLE_NAME_ADDITIONS = 18  # characters that W&B adds to a table's key and its run's id
_LENT = "FINETUNE_APP_WANDB_RUN_IS_OPEN"


def run_id_or(stored: str | None = None) -> str:
    """WANDB_RUN_ID comes first. A sweep's agent sets it to the id of its trial."""
    return os.environ.get("WANDB_RUN_ID") or stored or uuid.uuid4().hex[:12]


def lend_open_run() -> dict[str, str]:
    """The environment in which a child process logs to the trial that this one has opened.

    A sweep's function opens its run to read the settings, and no run can be opened twice.
    """
    run = getattr(sys.modules.get("wandb"), "run", None)
    is_trial = run is not None and run.id == os.environ.get("WANDB_RUN_ID") and not run.disabled
    return {_LENT: "1"} if is_trial else {}


def _under_sweep_agent() -> bool:
    return "WANDB_SWEEP_ID" in os.environ


class WandbSink:
    """The sink of a run folder. It owns the thread that sends its run, and its folds', to W&B."""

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
        self._logs_folds = has_folds and not (_under_sweep_agent() or _LENT in os.environ)
        if self._logs_folds and not config.group:
            config = replace(config, group=f"{name}-{run_id[:6]}")
        self._run = _QueuedRun(config, folder, run_id, name, settings)
        self._folds: queue.SimpleQueue[_QueuedRun | None] = queue.SimpleQueue()  # None ends it
        self._thread = threading.Thread(target=self._send_runs, daemon=True)
        self._thread.start()

    def fold(self, number: int) -> list["_QueuedRun"]:
        """The sink of a fold, if it gets one. Each is closed before the next is asked for."""
        if not self._logs_folds:
            return []
        fold = self._run.for_fold(number)
        self._folds.put(fold)
        return [fold]

    def show(self, event: Event) -> None:
        if event["event"] == "cross_validation":  # the last fold is done
            self._folds.put(None)
        self._run.show(event)

    def close(self, summary: dict[str, Any]) -> None:
        self._folds.put(None)
        self._run.close(summary)
        self._thread.join(self._run.max_seconds_to_finish())
        if self._thread.is_alive():
            terminal.say("Warning: W&B did not finish in time. events.jsonl is whole.")

    def _send_runs(self) -> None:
        offline_folders: list[str] = []
        if self._logs_folds:
            while fold := self._folds.get():
                fold.send(offline_folders)
        self._run.send(offline_folders)
        if offline_folders:
            command = f"wandb login && wandb sync {' '.join(offline_folders)}"
            terminal.say(f"W&B logged offline. To upload the run: {command}")


class _QueuedRun:
    """One W&B run. Training calls `show` and `close`, which only queue. The thread calls `send`."""

    def __init__(
        self,
        config: TrackerConfig,
        folder: RunFolder,
        run_id: str,
        name: str,
        settings: dict[str, Any],
    ) -> None:
        self._config = config
        self._folder = folder
        self._id = _shortened(run_id, _MAX_TAG_LENGTH)
        self._name = name
        self._settings = settings
        self._earlier_events = folder.read_events()
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()  # None ends it
        self._has_queued_history = False
        self._summary: dict[str, Any] = {}

    def for_fold(self, number: int) -> "_QueuedRun":
        return _QueuedRun(
            config=replace(self._config, upload_model=False, upload_images=False),
            folder=self._folder.fold(number),
            run_id=f"{self._id}-{number}",
            name=f"{self._name} fold {number}",
            settings=self._settings | {"fold": number},
        )

    def show(self, event: Event) -> None:
        if event["event"] in _LAUNCH_EVENTS:
            self._queue_history()  # which ends with this event
        elif "number" in event:
            self._events.put(event)

    def close(self, summary: dict[str, Any]) -> None:
        if not self._has_queued_history:  # a fold that an earlier launch finished
            self._queue_history()
        self._summary = summary
        self._events.put(None)

    def max_seconds_to_finish(self) -> float:
        # Each of starting, uploading and finishing may take the timeout.
        return 3 * self._config.timeout + 10 + self._model_upload_seconds()

    def send(self, offline_folders: list[str]) -> None:
        """Log events until the run is closed.

        A run that stays offline adds its folder to the list, and later runs then stay offline too.
        """
        wandb_folder = None
        is_lent = _LENT in os.environ
        try:
            run = self._open(offline=self._config.offline or bool(offline_folders))
            wandb_folder = shlex.quote(str(Path(run.dir).parent))
            try:
                final_step = self._log_events(run)
                self._log_results(run, final_step)
            finally:
                if is_lent:
                    run.summary.get("status")  # waits until W&B has taken all that came before
                else:
                    run.finish(exit_code=0 if self._summary.get("status") == "finished" else 1)
            if run.offline and not is_lent:
                offline_folders.append(wandb_folder)
        except Exception as error:  # nothing that goes wrong in tracking may end a run
            message = f"Warning: W&B stopped ({first_line(error)}). events.jsonl is whole."
            if wandb_folder:
                message += f" To upload the rest: wandb sync {wandb_folder}"
            terminal.say(message)

    def _queue_history(self) -> None:
        """Earlier launches' events go first, so that W&B gets what a kill or an outage lost."""
        self._has_queued_history = True
        for event in self._folder.history():
            self._events.put(event)

    def _open(self, offline: bool) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        if not os.access(Path.home(), os.W_OK):  # as on many clusters. Tables pass through these
            for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
                os.environ.setdefault(name, str(self._folder.path.absolute() / "wandb"))
        if tags := os.environ.get("WANDB_TAGS"):
            os.environ["WANDB_TAGS"] = ",".join(_as_tags(tags.split(",")))
        import wandb

        if _LENT in os.environ:
            run = wandb.attach(run_id=self._id)  # type: ignore[attr-defined]
            run.config.setdefaults(self._settings)
            return run
        mode = "offline" if offline else os.environ.get("WANDB_MODE", "online")
        if mode != "online":
            return self._init(mode)
        if wandb.login(prompt=False, verify=False):
            try:
                run = self._init("online")
                terminal.say(f"W&B shows this run at {run.url}")
                return run
            except wandb.Error as error:
                terminal.say(f"Warning: W&B is out of reach ({first_line(error)}). Going offline.")
                wandb.teardown()
        return self._init("offline")

    def _init(self, mode: Any) -> Any:
        import wandb

        config = self._config
        return wandb.init(
            id=self._id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=os.environ.get("WANDB_DIR") or self._folder.path,
            name=_shortened(self._name),
            project=_shortened(config.project),
            entity=config.entity,
            group=config.group and _shortened(config.group),
            tags=_as_tags(config.tags) or None,  # None leaves them to WANDB_TAGS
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

    def _log_events(self, run: Any) -> int:
        """Log each event that W&B lacks, and return a W&B step for the results."""
        # W&B drops a row whose step is not past the last, and training steps repeat after a
        # resume. Event numbers only rise, so they are W&B's step, and our `step` is the x axis.
        run.define_metric("*", step_metric="step")
        run.log({}, step=0, commit=False)  # until a first row, a resumed run says that it is at 0
        next_wandb_step: int = run.step
        # W&B may be ahead of the folder, as when a fold starts over. It has none of this launch.
        first_unsent = min(next_wandb_step, len(self._earlier_events))
        # W&B cannot delete rows, so it keeps the old ones for the steps that a resume does again.
        sent = {_identity(event): event for event in self._earlier_events[:first_unsent]}

        number = 0
        while event := self._events.get():
            number = event["number"]
            if number < first_unsent:
                continue
            # A step that is done again may go otherwise, as with a longer schedule or other ranks.
            earlier = sent.get(_identity(event))
            if earlier and earlier.get("loss") == event.get("loss"):
                continue
            if row := event_row(event):
                wandb_step = max(next_wandb_step, number)
                run.log(row, step=wandb_step, commit=True)
                next_wandb_step = wandb_step + 1
        return max(next_wandb_step, number)

    def _log_results(self, run: Any, wandb_step: int) -> None:
        summary = self._summary
        run.summary.update({key: summary[key] for key in ("status", "steps", "seconds")})
        if summary["validation"]:
            decisions = [event for event in self._folder.history() if event["event"] == "decision"]
            row = results_row(summary, decisions)
            if summary["status"] == "finished" and self._config.upload_images:
                row["best/mistakes"] = _mistake_images(self._folder)
            limit = _MAX_NAME_LENGTH - len(self._id) - _TABLE_NAME_ADDITIONS
            row = {_shortened(key, limit): value for key, value in row.items()}
            run.log(row, step=wandb_step, commit=True)
        if seconds := self._model_upload_seconds():
            self._upload_model(run, self._config.timeout + seconds)

    def _model_upload_seconds(self) -> float:
        """The extra time for uploading the model, or 0 if it is not uploaded."""
        if self._summary["status"] != "finished" or not self._config.upload_model:
            return 0
        size = sum(file.stat().st_size for file in self._folder.model.iterdir())
        return size / _MIN_UPLOAD_BYTES_PER_SECOND

    def _upload_model(self, run: Any, timeout: float) -> None:
        artifact = run.log_artifact(str(self._folder.model), name=f"model-{self._id}", type="model")
        if run.offline:
            return
        terminal.say("Uploading the model to W&B.")
        try:
            artifact.wait(timeout)
        except Exception as error:
            terminal.say(f"Warning: the model did not reach W&B ({first_line(error)}).")


def _shortened(name: str, limit: int = _MAX_NAME_LENGTH) -> str:
    """With a checksum in the place of its middle, so that different names stay apart."""
    if len(name) <= limit:
        return name
    checksum = f"-{zlib.crc32(ascii(name).encode()):08x}-"
    kept = (limit - len(checksum)) // 2
    return name[:kept] + checksum + name[-kept:]


def _as_tags(tags: Sequence[str]) -> list[str]:
    return [_shortened(tag, _MAX_TAG_LENGTH) for tag in tags if tag]


def _identity(event: Event) -> tuple[Any, ...]:
    return tuple(event.get(field) for field in _IDENTITY_FIELDS)


def event_row(event: Event) -> dict[str, Any]:
    """An event under the names that W&B shows. Empty for an event that it does not show."""
    row = {}
    for field, name in _FIELD_NAMES.get(event["event"], {}).items():
        row[name] = event.get(field)
    if event["event"] == "validation":
        for field, value in event.items():
            if isinstance(value, int | float) and field not in _NOT_SCORES:
                row[f"validation/{field}"] = value
    for field in ("lr", "moved"):
        row |= _prefixed(field, event.get(field, {}))
    row.pop("moved/head", None)  # a new head starts as noise
    if not row:
        return {}
    return {"step": event["step"], **row}


def results_row(summary: dict[str, Any], decisions: Sequence[Event]) -> dict[str, Any]:
    """A run's last row: its final scores and its tables."""
    row: dict[str, Any] = {"step": summary["steps"]}
    for split, prefix in (("validation", "best"), ("test", "test")):
        if scores := summary[split]:
            row |= _prefixed(prefix, _split_results(scores, summary["metrics"], summary["classes"]))
            for column, output in scores.get("outputs", {}).items():
                results = _split_results(output, (), output["classes"])
                row |= _prefixed(f"{prefix}/{column}", results)

    if "cross_validation" in summary:  # under a sweep's agent, the folds have no runs of their own
        keys = ["fold", "samples", *summary["metrics"]]
        folds = summary["cross_validation"]["folds"]
        row["folds"] = _table([{key: fold[key] for key in keys} for fold in folds])
    if "distillation" in summary:
        figures = [
            {"figure": title, "teacher": teacher, "student": student}
            for title, teacher, student in distillation_rows(summary)
        ]
        row["distillation"] = _table(figures)
    if decisions:
        reasons = []
        evidence = []
        for event in decisions:
            decision = {key: event[key] for key in ("step", "question", "choice")}
            reasons.append(decision | {"reason": event["reason"]})
            evidence += [decision | candidate for candidate in event["evidence"]]
        row["decisions"] = _table(reasons)
        row["evidence"] = _table(evidence)
    return row


def _split_results(
    scores: dict[str, Any], metrics: Sequence[str], classes: Sequence[str]
) -> dict[str, Any]:
    results = {metric: scores[metric] for metric in metrics}
    for metric, (low, high) in scores.get("interval", {}).items():
        results[f"{metric}_low"] = low
        results[f"{metric}_high"] = high
        results[f"{metric}_baseline"] = scores["baseline"][metric]
    for key, column in (("per_class", "class"), ("per_target", "target")):
        if scores.get(key):
            results[key] = _table([{column: name, **row} for name, row in scores[key].items()])
    if cells := confusion_cells(scores):
        results["confusion_matrix"] = _confusion_plot(cells, classes)
    if "pairs" in scores:
        rows = []
        for target, pairs in scores["pairs"].items():
            for label, predicted in pairs:
                rows.append({"target": target, "label": label, "predicted": predicted})
        results["predictions"] = _table(rows)
    return results


def _confusion_plot(cells: Sequence[list[int]], classes: Sequence[str]) -> Any:
    import wandb

    # The largest counts come first, since a long table is cut.
    rows = [
        {"Actual": classes[actual], "Predicted": classes[predicted], "nPredictions": count}
        for actual, predicted, count in sorted(cells, key=lambda cell: -cell[2])
    ]
    fields = {column: column for column in rows[0]}
    return wandb.plot_table("wandb/confusion_matrix/v1", _table(rows), fields)


def _mistake_images(folder: RunFolder) -> list[Any]:
    import wandb

    images = []
    for mistake in read_record(folder.mistakes)["mistakes"]:
        thumbnail = Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"])))
        caption = f"{mistake['label']}, predicted {mistake['predicted']}"
        images.append(wandb.Image(thumbnail, caption=caption))
    return images


def _table(rows: Sequence[dict[str, Any]]) -> Any:
    import wandb

    columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(column) for column in columns] for row in rows[:_MAX_TABLE_ROWS]]
    return wandb.Table(columns, cells, allow_mixed_types=True)


def _prefixed(prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in values.items()}

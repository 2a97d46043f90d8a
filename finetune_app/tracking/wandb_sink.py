"""One W&B run per run folder, fed from a thread so that W&B can never hold up training."""

import base64
import io
import os
import queue
import shlex
import threading
import uuid
from pathlib import Path
from typing import Any

from PIL import Image

from finetune_app.config import TrackerConfig
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import first_line
from finetune_app.runtime.files import read_record
from finetune_app.runtime.run_folder import Event, RunFolder

# For each kind of event: its fields, and their names in W&B.
_METRICS = {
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
    "validation": {
        "accuracy": "validation/accuracy",
        "balanced_accuracy": "validation/balanced_accuracy",
        "loss": "validation/loss",
    },
    "skipped": {"in_a_row": "train/skipped_in_a_row"},
    "audit": {"passed": "audit/passed"},
}


def new_run_id() -> str:
    """A sweep's agent has already chosen the id of its trial."""
    in_sweep = "WANDB_SWEEP_ID" in os.environ
    return (in_sweep and os.environ.get("WANDB_RUN_ID")) or uuid.uuid4().hex[:12]


class WandbSink:
    def __init__(
        self, config: TrackerConfig, folder: RunFolder, run_id: str, settings: dict[str, Any]
    ) -> None:
        self._config, self._folder, self._id, self._settings = config, folder, run_id, settings
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._summary: dict[str, Any] = {}
        # Earlier launches' events go first, so that W&B gets whatever a kill or an outage lost.
        for event in folder.history():
            self._events.put(event)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def show(self, event: Event) -> None:
        if "number" in event:
            self._events.put(event)

    def close(self, summary: dict[str, Any]) -> None:
        self._summary = summary
        self._events.put(None)
        # Each of starting, uploading and finishing may take the timeout.
        self._thread.join(3 * self._config.timeout + 10)

    def _work(self) -> None:
        try:
            run = self._open()
            try:
                self._log(run)
            finally:
                run.finish(exit_code=int(self._summary.get("status") != "finished"))
            if run.offline:
                folder = shlex.quote(str(Path(run.dir).parent))
                terminal.say(f"W&B ran offline. To upload: wandb login && wandb sync {folder}")
        except Exception as error:  # nothing that goes wrong in tracking may end a run
            terminal.say(f"Warning: W&B stopped ({first_line(error)}). events.jsonl is whole.")

    def _log(self, run: Any) -> None:
        # W&B drops a row whose step is not past the last, and training steps repeat after a
        # resume. Event numbers only rise, so they are its step, and `step` is the x axis.
        run.define_metric("*", step_metric="step")
        first_missing = number = run.step
        while event := self._events.get():
            number = event["number"]
            if number >= first_missing and (row := _row(event)):
                run.log(row, step=number, commit=True)
        run.summary.update({key: self._summary[key] for key in ("status", "steps", "seconds")})
        if self._summary["validation"]:
            run.log(self._results(run), step=number, commit=True)

    def _open(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        config = self._config
        mode = "offline" if config.offline else os.environ.get("WANDB_MODE", "online")

        def start(mode: Any) -> Any:
            return wandb.init(
                id=self._id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                dir=self._folder.path,
                name=self._folder.path.absolute().name,
                project=config.project,
                entity=config.entity,
                group=config.group,
                tags=config.tags,
                config=self._settings,
                settings=wandb.Settings(
                    console="off",
                    init_timeout=config.timeout,
                    finish_timeout=config.timeout,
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

    def _results(self, run: Any) -> dict[str, Any]:
        import wandb

        row: dict[str, Any] = {"step": self._summary["steps"]}
        classes = self._summary["classes"]
        for split, prefix in (("validation", "best"), ("test", "test")):
            if not (scores := self._summary[split]):
                continue
            for metric in ("accuracy", "balanced_accuracy"):
                row[f"{prefix}/{metric}"] = scores[metric]
            row[f"{prefix}/per_class"] = wandb.Table(
                ["class", "precision", "recall", "samples"],
                [[name, *values.values()] for name, values in scores["per_class"].items()],
            )
            cells = [
                [actual, predicted, count]
                for actual, counts in zip(classes, scores["confusion_matrix"], strict=True)
                for predicted, count in zip(classes, counts, strict=True)
                if count
            ]
            columns = ["Actual", "Predicted", "nPredictions"]
            row[f"{prefix}/confusion_matrix"] = wandb.plot_table(
                "wandb/confusion_matrix/v1",
                wandb.Table(list(columns), cells),
                {column: column for column in columns},
            )
        if self._summary["status"] == "finished" and self._config.upload_images:
            row["best/mistakes"] = [
                wandb.Image(
                    Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"]))),
                    caption=f"{mistake['label']}, predicted {mistake['predicted']}",
                )
                for mistake in read_record(self._folder.mistakes)["mistakes"]
            ]
        if self._summary["status"] == "finished" and self._config.upload_model:
            run.log_artifact(str(self._folder.model), name=f"model-{self._id}", type="model")
        return row


def _row(event: Event) -> dict[str, Any]:
    row = {name: event[field] for field, name in _METRICS.get(event["event"], {}).items()}
    for field in ("lr", "moved"):
        row |= {f"{field}/{stage}": value for stage, value in event.get(field, {}).items()}
    return row and {"step": event["step"], **row}

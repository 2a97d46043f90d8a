"""`finetune_app.train`: the train command, called from a script or a notebook.

It runs in a process of its own, as a run sets threads, seeds, signal handlers and the allocator.
The caller keeps its own, and gets all of the run's memory back.
"""

import html
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune_app.cli.compose import quoted
from finetune_app.cli.flags import as_overrides
from finetune_app.core.errors import UserError
from finetune_app.core.files import read_record
from finetune_app.core.run_folder import RunFolder, fresh_path

if TYPE_CHECKING:
    from torch import nn

    from finetune_app.inference.api import Labelled

_ERROR_PREFIX = "Error: "


@dataclass(frozen=True)
class Result:
    """A finished run: its `folder`, its `summary` and its `model`. A notebook shows its report."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str | None:
        report = RunFolder(self.folder).report
        if not report.exists():
            return None
        # In a frame, so that the page's style stays off the notebook.
        page = html.escape(report.read_text(encoding="utf-8"))
        style = "width: 100%; height: 800px; border: 0"
        return f'<iframe srcdoc="{page}" sandbox style="{style}"></iframe>'

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_record(RunFolder(self.folder).summary)

    @cached_property
    def model(self) -> "nn.Module":
        from finetune_app.inference.api import load_model

        return load_model(self.folder, trust_code=True)  # any code is what the caller just named


def train(
    data: "Labelled",
    *,
    minutes: float | None = None,
    folder: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> Result:
    """Train a model, or continue the run in `folder`.

    `data` is a folder of class folders, a zip of one, a label file, a DataFrame, a data set of
    Hugging Face or torchvision, `(images, labels)`, or a column of paths in class folders. What is
    in memory is copied to `frames/` in the run folder. `overrides` are the command line's words.
    Without a `+experiment=` among them it is `auto`.

    The result has the run's `folder`, its `summary` and its `model`, and a notebook shows it as
    the report. Training runs in a process of its own, so a `_target_` must be importable.
    """
    if isinstance(overrides, str):
        overrides = [overrides]
    overrides = as_overrides(overrides)
    overridden = {}
    for override in overrides:
        key, _, value = override.partition("=")
        overridden[key.lstrip("+")] = value
    run_dir = Path(folder or overridden.get("run.dir") or fresh_path()).expanduser().absolute()

    defaults = {"+experiment": "auto", **_data_keys(data, run_dir)}
    if minutes is not None:
        defaults["run.minutes"] = str(minutes)
    words = []
    for key, value in defaults.items():
        if key.lstrip("+") not in overridden:
            words.append(f"{key}={value}")
    words += overrides
    words.append(f"run.dir={quoted(str(run_dir))}")
    _train_in_subprocess(words)
    return Result(run_dir)


def _data_keys(data: Any, run_dir: Path) -> dict[str, str]:
    """The overrides that name the data. What is in memory is first saved as a label file."""
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser().absolute()
        if not path.exists():
            raise UserError(f"There is no folder or label file at {path}.")
        if path.is_dir() or path.suffix.lower() == ".zip":
            return {"data": "folder", "data.root": quoted(str(path))}
        return {"data": "csv", "data.labels": quoted(str(path))}

    from finetune_app.data.sources.frames import save_frame
    from finetune_app.data.sources.in_memory import as_frame

    labels = save_frame(as_frame(data), run_dir / "frames")
    return {"data": "csv", "data.labels": quoted(str(labels)), "data.root": quoted(os.getcwd())}


def _train_in_subprocess(words: list[str]) -> None:
    """Shows the run's output through `print`, which is what a notebook displays."""
    from finetune_app.tracking.wandb_sink import lend_open_run

    environment = os.environ | {
        **lend_open_run(),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    failure = ""  # the output from the error message on
    with subprocess.Popen(
        [sys.executable, "-uP", "-m", "finetune_app", *words],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                if failure or line.startswith(_ERROR_PREFIX):
                    failure += line
                else:
                    print(line, end="", flush=True)
        except BaseException:  # Ctrl-C, or a sweep's agent that stops its trial
            process.send_signal(signal.SIGTERM)  # it writes a checkpoint, and says how to resume
            print(process.stdout.read(), end="")
            raise
    if process.returncode:
        message = failure.removeprefix(_ERROR_PREFIX).strip()
        raise UserError(message or f"The run was stopped, with status {process.returncode}.")

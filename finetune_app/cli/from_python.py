"""`finetune_app.train`: the train command, called from a script or a notebook.

It runs in a process of its own, as a run sets threads, seeds, signal handlers and the allocator.
The caller keeps its own, and gets all of the run's memory back.
"""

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
from finetune_app.core.errors import UserError
from finetune_app.core.files import read_record
from finetune_app.core.run_folder import RunFolder, fresh_path

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn


@dataclass(frozen=True)
class Result:
    folder: Path

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_record(RunFolder(self.folder).summary)

    @cached_property
    def model(self) -> "nn.Module":
        from finetune_app.inference.api import load_model

        return load_model(self.folder, trust_code=True)  # any code is what the caller just named


def train(
    data: "str | os.PathLike[str] | pd.DataFrame",
    *,
    minutes: float | None = None,
    folder: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> Result:
    """Train on class folders, a label file or a DataFrame, or continue the run in `folder`.

    `overrides` are the command line's words. Without a `+experiment=` among them it is `auto`.
    """
    words = [overrides] if isinstance(overrides, str) else list(overrides)
    given = {word.partition("=")[0].lstrip("+"): word.partition("=")[2] for word in words}
    path = Path(folder or given.get("run.dir") or fresh_path()).expanduser().absolute()
    usual = {"+experiment": "auto", **_data_keys(data, path)}
    usual |= {"run.minutes": str(minutes)} if minutes is not None else {}
    first = [f"{key}={value}" for key, value in usual.items() if key.lstrip("+") not in given]
    _run([*first, *words, f"run.dir={quoted(str(path))}"])
    return Result(path)


def _data_keys(data: Any, folder: Path) -> dict[str, str]:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser().absolute()
        if not path.exists():
            raise UserError(f"There is no folder or label file at {path}.")
        source, key = ("folder", "data.root") if path.is_dir() else ("csv", "data.labels")
        return {"data": source, key: quoted(str(path))}

    from finetune_app.data.labels.frames import save_frame

    labels = save_frame(data, folder / "frames")
    return {"data": "csv", "data.labels": quoted(str(labels)), "data.root": quoted(os.getcwd())}


def _run(words: list[str]) -> None:
    """Shows the run's output through `print`, which is what a notebook displays."""
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8:backslashreplace"}
    failure = ""
    with subprocess.Popen(
        [sys.executable, "-uP", "-m", "finetune_app", *words],
        env=os.environ | own,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                if failure or line.startswith("Error: "):
                    failure += line
                else:
                    print(line, end="", flush=True)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)  # it writes a checkpoint, and says how to resume
            print(process.stdout.read(), end="")
            raise
    if process.returncode:
        message = failure.removeprefix("Error: ").strip()
        raise UserError(message or f"The run was stopped, with status {process.returncode}.")

"""The files of one run. docs/reference/formats.md describes them."""

import errno
import fcntl
import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from finetune_app.core import terminal
from finetune_app.core.errors import UserError

Event = dict[str, Any]

# What flock gives on Lustre without its option `flock`, and on NFS without a lock daemon.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = path / "run.json"
        self.request = path / "request.yaml"
        self.config = path / "config.yaml"  # the plan
        self.dataset = path / "dataset.json"
        self.relations = path / "relations.npz"
        self.start = path / "start"
        self.parent = path / "parent"  # of an update
        self.schedule = path / "schedule.yaml"
        self.events = path / "events.jsonl"
        self.summary = path / "summary.json"
        self.mistakes = path / "mistakes.json"
        self.decisions = path / "decisions.json"
        self.thresholds = path / "thresholds.csv"
        self.suspects = path / "suspects.csv"
        self.suspects_page = path / "suspects.html"
        self.review = path / "review.json"
        self.held_out = path / "held_out.npz"
        self.out_of_fold = path / "out_of_fold.csv"
        self.folds = path / "folds"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.before_refit = path / "model_before_refit"
        self.report = path / "report.html"

    def fold(self, number: int) -> "RunFolder":
        return RunFolder(self.folds / str(number))

    def begun_folds(self) -> list["RunFolder"]:
        folds = (self.fold(number) for number in count(1))
        return list(takewhile(lambda fold: fold.events.exists(), folds))

    def forget_training(self) -> None:
        """Of a fold, which then starts anew. Its events stay, as they count the time used."""
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        self.decisions.unlink(missing_ok=True)
        self.summary.unlink(missing_ok=True)

    def results(self) -> list[Path]:
        """The files that a launch writes at its end, which the next launch outdates."""
        reviews = [self.mistakes, self.suspects, self.review, self.thresholds, self.held_out]
        return [self.summary, self.report, self.suspects_page, self.schedule, *reviews]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The kernel drops the lock when the process dies, however it dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another job is running in {self.path}. Wait for it, or set another run.dir."
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                terminal.say(
                    f"Warning: the file system of {self.path} has no locks, so nothing keeps a "
                    "second job out of this folder."
                )
            yield

    def refuse_foreign_files(self) -> None:
        """Never overwrite what merely has the name of one of our files."""
        if self.identity.exists():
            return
        for path in vars(self).values():
            if path != self.path and path.exists():
                raise UserError(
                    f"{self.path} holds {path.name} but is not a run folder. Set another run.dir."
                )

    def require_visible(self) -> None:
        if not self.identity.exists():
            raise UserError(f"This node cannot see {self.path}. All nodes must share run.dir.")

    def require_run(self) -> None:
        if not self.identity.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no {self.identity.name}.")

    def jobs(self) -> list["RunFolder"]:
        """The numbered runs inside a sweep's folder. Any other folder has none."""
        inside = [identity.parent for identity in self.path.glob(f"*/{self.identity.name}")]
        numbered = {int(path.name): path for path in inside if path.name.isdecimal()}
        return [] if self.identity.exists() else [RunFolder(numbered[n]) for n in sorted(numbered)]

    def read_events(self) -> list[Event]:
        """Every whole line. A kill can cut the last one short."""
        lines = self.events.read_bytes().split(b"\n")[:-1] if self.events.exists() else []
        return [json.loads(line) for line in lines]

    def history(self) -> list[Event]:
        """The events that led to the present weights, without the steps that a resume redid."""
        kept: list[Event] = []
        for event in self.read_events():
            if event["event"] in ("start", "resume"):
                kept = [old for old in kept if old["number"] < event["checkpoint_events"]]
            kept.append(event)
        return kept


def fresh_path() -> str:
    return f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}-{uuid.uuid4().hex[:4]}"

"""What a report shows of one run, which may still be going or have been killed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune_app.runtime.files import read_record
from finetune_app.runtime.run_folder import Event, RunFolder
from finetune_app.tracking.wording import split_title

# What a run of format 1 has in place of the summary's own list.
_FORMER_METRICS = ["accuracy", "balanced_accuracy"]


@dataclass(frozen=True)
class RunView:
    """The records in one run folder. Those that it lacks are empty."""

    folder: RunFolder
    summary: dict[str, Any]
    history: list[Event]
    mistakes: list[dict[str, Any]]
    review: dict[str, Any]
    mistakes_split: str

    @classmethod
    def read(cls, folder: RunFolder) -> "RunView":
        folder.require_run()
        read_record(folder.identity)  # refuses a newer format
        summary, mistakes, review = map(_optional, (folder.summary, folder.mistakes, folder.review))
        found, split = mistakes.get("mistakes", []), mistakes.get("split", "validation")
        return cls(folder, summary, folder.history(), found, review, split)

    @property
    def name(self) -> str:
        return str(self.folder.path)

    @property
    def split(self) -> str:
        """The one that the report shows: the run made no choice on the test images."""
        return "test" if self.summary.get("test") else self.title_of("validation")

    def title_of(self, split: str) -> str:
        return split_title(split, self.summary)

    @property
    def scores(self) -> dict[str, Any]:
        return dict(self.summary.get("test") or self.summary.get("validation") or {})

    @property
    def kept_step(self) -> int | None:
        return (self.summary.get("validation") or {}).get("step")

    @property
    def task(self) -> str:
        return str(self.summary.get("task", "single_label"))

    @property
    def select(self) -> str:
        """The metric that picks the best model."""
        records = [self.summary, *self.events("validation")]
        return next((record["select"] for record in records if "select" in record), "accuracy")

    @property
    def metrics(self) -> list[str]:
        """Those of the task, with the one that picks the best model first."""
        known = self.summary.get("metrics", _FORMER_METRICS if self.summary else [self.select])
        return sorted(known, key=lambda metric: metric != self.select)

    def events(self, kind: str) -> list[Event]:
        return [event for event in self.history if event["event"] == kind]

    def fold_validations(self) -> list[list[Event]]:
        histories = (fold.history() for fold in self.folder.begun_folds())
        return [[event for event in own if event["event"] == "validation"] for own in histories]

    def _measurements(self) -> list[Event]:
        """A model that learns from all folds has no validations, but still says how it moved."""
        return self.events("validation") or self.events("drift")

    def messages(self, kind: str) -> list[str]:
        return list(dict.fromkeys(event["message"] for event in self.events(kind)))

    def phases(self) -> list[dict[str, Any]]:
        """Each phase's opening event, with its last step, its audit and its last validation."""
        openings = self.events("phase")
        ends = [event["step"] for event in openings[1:] + self.history[-1:]]
        audits = {event["phase"]: event for event in self.events("audit")}
        validations = {event["phase"]: event for event in self._measurements()}
        return [
            opening | {"end": end, "audit": audits.get(i), "validation": validations.get(i)}
            for i, (opening, end) in enumerate(zip(openings, ends, strict=False))
        ]

    def timeline(self) -> dict[str, list[dict[str, Any]]]:
        """From the head down, what each stage did in each phase."""
        measured = [name for event in self._measurements()[:1] for name in event["moved"]]
        phases, stages = self.phases(), dict.fromkeys(["head", *reversed(measured)])
        return {stage: [_stage_in(phase, stage) for phase in phases] for stage in stages}

    def decisions(self) -> list[Event]:
        """Each with the `columns` of its evidence, which not every candidate needs to have."""
        return [
            event
            | {"columns": list(dict.fromkeys(key for row in event["evidence"] for key in row))}
            for event in self.events("decision")
        ]


def _optional(path: Path) -> dict[str, Any]:
    return read_record(path) if path.exists() else {}


def _stage_in(phase: dict[str, Any], stage: str) -> dict[str, Any]:
    # A phase lists a stage as "NAME", or as "NAME (which of it)".
    listed = [name for name in phase["stages"] if name == stage or name.startswith(f"{stage} (")]
    which = listed[0].removeprefix(stage).strip(" ()") if listed else ""
    words = {"": "", "part": "partly trained"}.get(which, which) if listed else "frozen"
    # A new head starts as noise, so its distance from there says nothing.
    moved = (phase["validation"] or {}).get("moved", {}).get(stage) if stage != "head" else None
    figure = f"{moved:.2%}" if moved or (listed and moved is not None) else ""
    return {"trained": bool(listed), "text": f"{words} {figure}".strip() or "trained"}

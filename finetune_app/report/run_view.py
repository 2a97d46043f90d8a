"""What a report shows of one run, which may still be going or have been killed."""

from dataclasses import dataclass
from typing import Any

from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import read_record
from finetune_app.runtime.run_folder import Event, RunFolder

_MOST_PAIRS = 15


@dataclass(frozen=True)
class RunView:
    name: str
    summary: dict[str, Any]
    history: list[Event]
    mistakes: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: RunFolder) -> "RunView":
        if not folder.identity.is_file():
            raise UserError(f"{folder.path} is not a run folder: it has no {folder.identity.name}.")
        read_record(folder.identity)  # refuses a newer format
        summary = read_record(folder.summary) if folder.summary.exists() else {}
        mistakes = read_record(folder.mistakes)["mistakes"] if folder.mistakes.exists() else []
        return cls(str(folder.path), summary, folder.history(), mistakes)

    def events(self, kind: str) -> list[Event]:
        return [event for event in self.history if event["event"] == kind]

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(event["message"] for event in self.events("warning")))

    def phases(self) -> list[dict[str, Any]]:
        """Each phase's opening event, with its last step, its audit and its last validation."""
        openings = self.events("phase")
        ends = [event["step"] for event in openings[1:] + self.history[-1:]]
        audits = {event["phase"]: event for event in self.events("audit")}
        validations = {event["phase"]: event for event in self.events("validation")}
        return [
            opening | {"end": end, "audit": audits.get(i), "validation": validations.get(i)}
            for i, (opening, end) in enumerate(zip(openings, ends, strict=False))
        ]

    def stages(self) -> list[str]:
        """From the head down."""
        return [
            name for event in self.events("validation")[:1] for name in reversed(event["moved"])
        ]

    def confused_pairs(self) -> list[tuple[int, str, str]]:
        classes, matrix = self.summary["classes"], self.summary["validation"]["confusion_matrix"]
        pairs = [
            (count, actual, predicted)
            for actual, row in zip(classes, matrix, strict=True)
            for predicted, count in zip(classes, row, strict=True)
            if count and predicted != actual
        ]
        return sorted(pairs, key=lambda pair: -pair[0])[:_MOST_PAIRS]

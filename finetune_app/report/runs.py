"""What a report shows of one run, and what sets several apart: settings, scores and images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from finetune_app.core.config import flatten
from finetune_app.core.files import read_record
from finetune_app.core.migrate import read_configs, read_mistakes, read_summary
from finetune_app.core.run_folder import Event, RunFolder
from finetune_app.data.fingerprint import split_digest
from finetune_app.data.samples import TEST, VALIDATION
from finetune_app.tasks import paired
from finetune_app.tasks.registry import task_type
from finetune_app.tracking.wording import (
    describe_setup,
    metric_text,
    metric_title,
    names_text,
    split_title,
)

# Of a run's path, in a chart's legend.
_MAX_PATH_CHARACTERS = 30
_MAX_DOUBTED_SHARE = 0.25


@dataclass(frozen=True)
class RunView:
    """The records in one run folder.

    The run may still be going or have been killed, so any of them may be empty.
    """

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
        mistakes = read_mistakes(folder) if folder.mistakes.exists() else {}
        return cls(
            folder=folder,
            summary=read_summary(folder) if folder.summary.exists() else {},
            history=folder.history(),
            mistakes=mistakes.get("mistakes", []),
            review=read_record(folder.review) if folder.review.exists() else {},
            mistakes_split=mistakes.get("split", VALIDATION),
        )

    @property
    def name(self) -> str:
        return str(self.folder.path)

    @property
    def setup(self) -> str:
        summary = self.summary
        if "engine" not in summary:
            return ""
        return describe_setup(summary["engine"], summary["world_size"], summary["precision"])

    @property
    def scores(self) -> dict[str, Any]:
        """Those that the report details: the test split's if possible, as no choice used it."""
        return dict(self.summary.get(TEST) or self.summary.get(VALIDATION) or {})

    @property
    def split(self) -> str:
        """The title of the split that `scores` are from."""
        return self.title_of(TEST if self.summary.get(TEST) else VALIDATION)

    def title_of(self, split: str) -> str:
        return split_title(split, self.summary)

    @property
    def has_learned(self) -> bool:
        """False if the scores do not beat guessing. What rests on the model then means nothing."""
        return self.scores.get("beats_guessing") is not False

    @property
    def learning_curve(self) -> dict[str, Any] | None:
        """It is a frozen model's, and says nothing of one that is past its end already."""
        curve: dict[str, Any] | None = self.review.get("learning_curve")
        if not (curve and self.has_learned):
            return None
        lead = (self.scores.get(curve["metric"]) or 0) - curve["doubled"]
        if task_type(self.task).is_error(curve["metric"]):
            lead = -lead
        return None if curve["helps"] and lead > 0 and self.has_thawed else curve

    @property
    def has_judged_labels(self) -> bool:
        """Where nothing can be learned, so many labels look wrong that none stands out."""
        checked = self.review.get("checked", 0)
        are_few = self.review.get("suspect_count", 0) < _MAX_DOUBTED_SHARE * checked
        return bool(checked) and (self.has_learned or are_few)

    @property
    def has_thawed(self) -> bool:
        return any(phase["stages"] != ["head"] for phase in self.events("phase"))

    @property
    def trains_at_higher_loss(self) -> bool:
        """Than that of validation, at the end. Readers take that for a fault."""
        training = self.events("train")
        validation = self.events("validation")
        if not (training and validation):
            return False
        return bool((training[-1]["loss"] or 0) > (validation[-1]["loss"] or 0))

    @property
    def kept_step(self) -> int | None:
        scores = self.summary.get(VALIDATION) or {}
        return scores.get("step")

    @property
    def task(self) -> str:
        return str(self.summary.get("task", "single_label"))

    @property
    def select(self) -> str:
        """The metric that picks the best model."""
        for record in [self.summary, *self.events("validation")]:
            if "select" in record:
                return str(record["select"])
        return "accuracy"

    @property
    def metrics(self) -> list[str]:
        """Those of the task, with the one that picks the best model first."""
        select = self.select
        if not self.summary:
            return [select]
        metrics = self.summary["metrics"]
        return sorted(metrics, key=lambda metric: metric != select)

    def events(self, kind: str) -> list[Event]:
        return _of_kind(self.history, kind)

    def messages(self, kind: str) -> list[str]:
        """Each once, although every resume repeats them."""
        return list(dict.fromkeys(event["message"] for event in self.events(kind)))

    def fold_validations(self) -> list[list[Event]]:
        return [_of_kind(fold.history(), "validation") for fold in self.folder.begun_folds()]

    def phases(self) -> list[dict[str, Any]]:
        """Each phase's opening event, with its last step, its audit and how far stages moved."""
        openings = self.events("phase")
        audits = {event["phase"]: event for event in self.events("audit")}
        last_measurements = {event["phase"]: event for event in self._measurements()}
        phases = []
        for index, opening in enumerate(openings):
            is_last = index == len(openings) - 1
            ending = self.history[-1] if is_last else openings[index + 1]
            moved = last_measurements.get(index, {}).get("moved", {})
            phases.append(
                {**opening, "end": ending["step"], "audit": audits.get(index), "moved": moved}
            )
        return phases

    def timeline(self) -> dict[str, list[dict[str, Any]]]:
        """From the head down, what each stage did in each phase."""
        stages = ["head"]
        if measurements := self._measurements():
            stages += reversed(measurements[0]["moved"])
        phases = self.phases()
        return {stage: [_timeline_cell(phase, stage) for phase in phases] for stage in stages}

    def decisions(self) -> list[Event]:
        """Each with the `columns` of its evidence, which not every candidate needs to have."""
        decisions = []
        for event in self.events("decision"):
            columns = dict.fromkeys(key for candidate in event["evidence"] for key in candidate)
            decisions.append(event | {"columns": list(columns)})
        return decisions

    def by_column(self) -> dict[str, "RunView"]:
        """For each column of a multi-output run, the view of a run that learned it alone."""
        views = {}
        for column, scores in self.scores.get("outputs", {}).items():
            summary = self.summary | {
                "column": column,
                "task": scores["task"],
                "classes": scores["classes"],
                "select": scores["select"],
                "metrics": list(scores["interval"]),
            }
            for key in (VALIDATION, TEST, "calibration"):
                record = self.summary.get(key) or {}
                summary[key] = record.get("outputs", {}).get(column)
            views[column] = replace(self, summary=summary)
        return views

    def _measurements(self) -> list[Event]:
        """The events that say how far the weights have moved.

        A model that learns from all folds has no validations, but still records that.
        """
        return self.events("validation") or self.events("drift")


def _of_kind(events: Sequence[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def _timeline_cell(phase: dict[str, Any], stage: str) -> dict[str, Any]:
    # A new head starts as noise, so its distance from there says nothing.
    moved = None if stage == "head" else phase["moved"].get(stage)
    # A phase lists a stage as "NAME", or as "NAME (which of it)".
    entries = [name for name in phase["stages"] if name == stage or name.startswith(f"{stage} (")]
    if not entries:
        return {"trained": False, "text": f"frozen {moved:.2%}" if moved else "frozen"}

    text = entries[0].removeprefix(stage).strip(" ()")
    if text == "part":
        text = "partly trained"
    if moved is not None:
        text = f"{text} {moved:.2%}".strip()
    return {"trained": True, "text": text or "trained"}


# Comparing runs


def score_columns(runs: Sequence[RunView]) -> list[tuple[str, str]]:
    """Pairs of a split and a metric: each validation metric, and on a test split the first."""
    metrics = list(dict.fromkeys(metric for run in runs for metric in run.metrics))
    columns = [(VALIDATION, metric) for metric in metrics]
    if any(run.summary.get(TEST) for run in runs):
        columns.append((TEST, metrics[0]))
    return columns


def differing_settings(runs: Sequence[RunView], as_typed: bool = False) -> dict[str, list[Any]]:
    """Each run's value, for the keys on which they do not all agree."""
    settings_by_run = [_settings(run.folder, as_typed) for run in runs]
    differing = {}
    for key in dict.fromkeys(key for settings in settings_by_run for key in settings):
        values = [settings.get(key) for settings in settings_by_run]
        if key != "run.dir" and any(value != values[0] for value in values):
            differing[key] = values
    return differing


def _settings(folder: RunFolder, as_typed: bool) -> dict[str, Any]:
    if not folder.config.exists():
        return {}
    configs = read_configs(folder)
    return flatten(asdict(configs.request if as_typed else configs.plan))


def titles(runs: Sequence[RunView]) -> list[str]:
    """Each run's folder with the settings that set it apart."""
    columns = []  # for each key, every run's "key=value"
    for key, values in differing_settings(runs, as_typed=True).items():
        if not key.startswith("tracker."):
            columns.append([_setting_text(key, value) for value in values])
    # First the keys that tell most runs apart, and of those the shortest.
    columns.sort(key=lambda texts: (-len(set(texts)), max(map(len, texts))))

    names = [run.folder.path.name for run in runs]
    if len(set(names)) < len(runs):
        names = [run.name[-_MAX_PATH_CHARACTERS:] for run in runs]
    if not columns:
        return names
    return [f"{name}: {' '.join(texts)}" for name, *texts in zip(names, *columns, strict=True)]


def _setting_text(key: str, value: Any) -> str:
    return f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"


def verdict(runs: Sequence[RunView]) -> str:
    """Names the best run and those that it does not clearly beat, if all share held-out images."""
    runs = [run for run in runs if run.summary.get(VALIDATION)]
    if len(runs) < 2:
        return ""
    for split in (VALIDATION, TEST):
        scored = [paired.read_held_out(run.folder.held_out, split) for run in runs]
        if paired.are_of_the_same_images(scored):
            return _ranking(dict(zip((run.name for run in runs), scored, strict=True)), split)
    return (
        "No run is named the best, as they have not all kept their predictions for the same "
        "held-out images and classes. `finetune-app compare` tests two on any labelled images."
    )


def _ranking(scored: dict[str, Any], split: str) -> str:
    metric = paired.shared_metric([model.task for model in scored.values()])
    scores = {name: model.scores() for name, model in scored.items()}
    task = next(iter(scored.values())).task
    best, *others = sorted(scores, key=lambda name: -task.goodness(scores[name], metric))
    close = []
    for name in others:
        if paired.paired_test(scored[name], scored[best], metric).verdict != paired.BETTER:
            close.append(name)
    opening = (
        f"Best: {best}, with a {split} {metric_title(metric)} of "
        f"{metric_text(metric, scores[best][metric])} against "
        f"{metric_text(metric, scores[others[0]][metric])} for {others[0]}."
    )
    if not close:
        return f"{opening} Its lead is beyond noise."
    return f"{opening} Its lead is within noise of {names_text(close, limit=5)}."


def unfair_comparisons(runs: Sequence[RunView]) -> list[str]:
    """A sentence for each split whose images or labels are not the same in all runs."""
    runs = [run for run in runs if run.folder.dataset.exists()]
    fingerprints = [read_record(run.folder.dataset)["images"] for run in runs]
    sentences = []
    for split in (VALIDATION, TEST):
        names_by_digest: dict[str, list[str]] = {}
        for run, fingerprint in zip(runs, fingerprints, strict=True):
            if split == VALIDATION or run.summary.get(split):
                names_by_digest.setdefault(split_digest(fingerprint, split), []).append(run.name)
        groups = [", ".join(names) for names in names_by_digest.values()]
        if len(groups) > 1:
            sentences.append(
                f"These runs were scored on different images or labels, so their {split} scores "
                f"cannot be compared. There are {len(groups)} {split} sets: {'; '.join(groups)}."
            )
    return sentences

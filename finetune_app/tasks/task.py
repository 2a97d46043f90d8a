"""What training and prediction need to know about a kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError, suggestion
from finetune_app.core.hardware import to_device
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.spec import LabelSpec
from finetune_app.tasks import ridge

Scores = dict[str, Any]
Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Question:
    """What the user asks of `predict`."""

    top_k: int = 1
    probabilities: bool = False
    threshold: float | None = None  # for every class that `thresholds` does not name
    thresholds: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.top_k < 1:
            raise UserError(f"top_k must be above 0, not {self.top_k}.")
        for threshold in (self.threshold or 0, *self.thresholds.values()):
            if not 0 <= threshold <= 1:
                raise UserError(f"A threshold is a probability from 0 to 1, not {threshold}.")


@dataclass(frozen=True)
class Verdicts:
    """What held-out predictions say of each image's label."""

    doubted: np.ndarray  # whether they disagree with it
    scores: np.ndarray  # from 0 to 1, and higher where the label is likelier to be wrong
    suggested: np.ndarray  # in the form of the targets


class Task(ABC):
    """The loss, the metrics and the answers for one kind of label.

    `logits` are always the module's own outputs, (N, C). `targets` are as `label_kind` holds them.
    A NaN among those is a cell that nobody knows, which counts in no loss, fit or score.
    """

    name: ClassVar[str]
    label_kind: ClassVar[type[Labels]]  # how its labels are read, held and counted
    metrics: tuple[str, ...]  # the usual one first
    about_outputs: ClassVar[str]  # for the model card
    # transformers' name for it. Under "regression" a pipeline gives the outputs as they are.
    problem_type: ClassVar[str] = "regression"
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)
    is_scale_free: ClassVar[bool] = True  # whether `link` rescales a least-squares fit
    keeps_logits: ClassVar[bool] = True  # whether `reduce` gives the logits as they are

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.select = self.metrics[0]
        self.class_weights: Any = None  # what train.class_weights came to
        self.notes: list[str] = []
        self.label_spec = LabelSpec()  # how training read its labels
        # `logits * scale + shift` is calibrated, or in the labels' own units.
        self.scale, self.shift = np.ones(len(classes)), np.zeros(len(classes))
        self.numbers = self.label_kind.numbers_among(classes)  # which outputs are measurements
        self.columns = {"": slice(0, len(classes))}  # the outputs that give one answer together
        self._constants: dict[tuple[str, torch.device], torch.Tensor] = {}

    @classmethod
    def augmentation_for(cls, classes: Sequence[str]) -> Mapping[str, Any]:
        """What `auto` stands for under `augment`."""
        if cls.label_kind.numbers_among(classes).any():  # a size or a shade changes with the image
            return {"min_area": 1.0, "max_aspect": 1.0, "flip": False, "jitter": 0.0}
        return {"min_area": 0.6, "max_aspect": 1.33, "flip": True, "jitter": 0.2}

    @classmethod
    def is_error(cls, metric: str) -> bool:
        """Whether lower is better. A column's name may come before the metric's."""
        return metric.rpartition("/")[2] in cls.lower_is_better

    @classmethod
    def for_training(
        cls,
        config: TrainConfig,
        classes: Sequence[str],
        targets: np.ndarray,
        label_spec: LabelSpec | None = None,
    ) -> Self:
        task = cls(classes)
        task.label_spec = label_spec or LabelSpec()
        task._settle(config, targets)
        if config.select != "auto":
            task.check_metric("train.select", config.select)
            task.select = config.select
        return task

    @classmethod
    def from_record(cls, record: Mapping[str, Any], classes: Sequence[str]) -> Self:
        task = cls(classes)
        task.select = record.get("select", task.select)
        task.label_spec = LabelSpec.from_record(record)
        task._restore(record)
        return task

    @abstractmethod
    def _settle(self, config: TrainConfig, targets: np.ndarray) -> None:
        """Prepare the loss for these training targets, and set `class_weights`."""

    @abstractmethod
    def _restore(self, record: Mapping[str, Any]) -> None:
        """Take back what `to_record` stored."""

    def to_record(self) -> dict[str, Any]:
        return {"name": self.name, "select": self.select, **self.label_spec.to_record()}

    def export(self, weights: Weights, layers: Sequence[str]) -> tuple[Weights, dict[str, Any]]:
        """The weights and the record for a model folder.

        `layers` names the linear layers whose mean output is the logits, if there are such.
        """
        return weights, self.to_record()

    def undo_export(self, weights: Weights, layers: Sequence[str]) -> Weights:
        """A model folder's weights as training had them."""
        return weights

    def finish_module(self, module: torch.nn.Module) -> None:  # noqa: B027
        """Add to a loaded module whatever `export` could not put into its weights."""

    def finished(self, logits: torch.Tensor) -> torch.Tensor:
        """What `finish_module` has added, for logits that did not pass through the module."""
        return logits

    # Training

    @abstractmethod
    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The training loss, summed over the rows."""

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        """How much each row counts in `loss_sum`."""
        return np.ones(len(targets))

    def loss_weight(self, targets: np.ndarray) -> float:
        """What the sum over a global batch is divided by."""
        return float(self.row_weights(targets).sum())

    def _constant(self, name: str, device: torch.device) -> torch.Tensor:
        """The array attribute `name`, copied to the device once so that no step waits for it."""
        if (name, device) not in self._constants:
            values = torch.tensor(getattr(self, name), dtype=torch.float32)
            self._constants[name, device] = to_device(values, device)
        return self._constants[name, device]

    # Fitting a head on features (N, D). Rows of one group are held out together.

    def fit_head(
        self, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        """The weight (C, D), the bias, and the regularisation with its held-out scores."""
        return ridge.fit_head(self, features, targets, groups)

    def out_of_fold(
        self, features: torch.Tensor, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> torch.Tensor:
        """Each row's logits from a ridge head that did not see its label."""
        return ridge.out_of_fold(self, features, targets, groups)

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        """What a least-squares fit should give for these targets, (N, C)."""
        return torch.tensor(targets, dtype=torch.float32)

    def link(
        self, fitted: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The scale and the shift that make logits of a least-squares fit's held-out outputs."""
        return torch.ones(len(self.classes)), torch.zeros(len(self.classes))

    # Scoring

    @property
    def key_metrics(self) -> tuple[str, ...]:
        """Those that an export must not lose."""
        return self.metrics[0], self.select

    def reduce(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The row for each image that `scores` needs."""
        return logits.float()

    def table(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """`reduce`, for arrays."""
        return self.reduce(torch.from_numpy(logits), torch.tensor(targets)).numpy()

    @abstractmethod
    def scores(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        """The plain loss, the number of samples, each of `metrics`, and details."""

    @abstractmethod
    def context(
        self, table: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        """What a reader needs beside the scores: `baseline`, `interval` and `never_right`.

        The baseline is what the best constant answer scores on these targets. In the intervals,
        the rows of one of `groups` count as one trial.
        """

    def scores_of_part(self, table: np.ndarray, targets: np.ndarray) -> Scores:
        """The metrics of some of a split's images, which may lack some of its labels."""
        scores = self.scores(table, targets)
        return {key: scores[key] for key in ("samples", *self.metrics)}

    def judged_scores(
        self, table: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
    ) -> Scores:
        """The scores in their context, and whether their whole interval beats the baseline."""
        context = self.context(table, targets, groups)
        metric = self.select if self.select in context["interval"] else self.metrics[0]
        worst = min(self.goodness({metric: end}, metric) for end in context["interval"][metric])
        beats = worst > self.goodness(context["baseline"], metric)
        return self.scores(table, targets) | context | {"beats_guessing": beats}

    @abstractmethod
    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """How far each output is wrong, (N, C); 0 where it is not.

        For classes and labels, it is the confidence in the wrong answer.
        """

    def calibration_error(self, table: np.ndarray, targets: np.ndarray) -> float | None:
        """The expected calibration error, if the task gives probabilities."""
        return None

    def expected_losses(self, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
        """What the logits `after` should lose against those `before`, whatever the labels."""
        return {}

    @abstractmethod
    def verdicts(self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray) -> Verdicts:
        """Judge the labels by logits from models that never saw them."""

    def goodness(self, scores: Scores, metric: str) -> float:
        """Higher is better, and a score that is no number is the worst."""
        value = scores[metric]
        if value is None or not np.isfinite(value):
            return -np.inf
        return float(-value if self.is_error(metric) else value)

    def check_metric(self, key: str, metric: str) -> None:
        if metric not in (known := (*self.metrics, "loss")):
            raise UserError(
                f"With task={self.name}, {key} must be one of {', '.join(known)}, not {metric}."
            )

    # Prediction

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores | None:
        """Fit what turns logits into answers on held-out images, and say what that changed."""
        return None

    def values(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities, or numbers in the labels' own units."""
        return self.activate(torch.from_numpy(logits * self.scale + self.shift)).numpy()

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        """From `logits * scale + shift` to `values`. It exports to ONNX."""
        return rescaled

    @property
    def softmax_scale(self) -> float:
        """The calibration's factor if all outputs are rivals in one softmax, and else 0."""
        return 0.0

    def doubt(self, values: np.ndarray) -> np.ndarray:
        """For each row, from 0 for a sure answer to 1 for a toss-up. A number shows none."""
        return np.zeros(len(values))

    def likeliest(self, logits: np.ndarray, among: slice = slice(None)) -> int:
        """Of these outputs for one image, the likeliest class, or else the first number."""
        chances = self.values(logits[None])[0] * ~self.numbers
        return int(np.arange(len(chances))[among][chances[among].argmax()])

    def evidence(self, logits: torch.Tensor, output: int) -> torch.Tensor:
        """What speaks for this output in each row, for a heat map."""
        return logits[:, output]

    @abstractmethod
    def answerer(self, question: Question) -> Callable[[np.ndarray], dict[str, Any]]:
        """What gives the fields of an image's prediction from its row of `values`."""

    @abstractmethod
    def describe(self, row: np.ndarray) -> str:
        """The usual answer for a row of `values`, as text."""

    def label_text(self, target: np.ndarray) -> str:
        """An image's target as text."""
        shown = np.where(self.numbers, ~np.isnan(target), target > 0.5)
        return ", ".join(
            f"{self.classes[at]}={target[at]:.6g}" if self.numbers[at] else self.classes[at]
            for at in np.flatnonzero(shown).tolist()
        )

    @property
    def headers(self) -> list[str]:
        """Those of the label columns in a new label file."""
        usual = "labels" if self.label_kind.are_lists else "label"
        return self.label_kind.headers(self.classes) or [usual]

    def _thresholds(self, question: Question, usual: np.ndarray) -> np.ndarray:
        """Each class's threshold: the one that the user gave, or else the usual one."""
        chosen = usual.copy()
        if question.threshold is not None:
            chosen[:] = question.threshold
        for name, threshold in question.thresholds.items():
            if name not in self.classes:
                raise UserError(f"The model has no '{name}'. {suggestion(name, self.classes)}")
            chosen[self.classes.index(name)] = threshold
        return chosen

    def _by_class(self, row: np.ndarray) -> dict[str, float]:
        return {name: float(f"{value:.9g}") for name, value in zip(self.classes, row, strict=True)}

    def _probabilities(self, row: np.ndarray, question: Question) -> dict[str, Any]:
        return {"probabilities": self._by_class(row)} if question.probabilities else {}

    def _stored_row(self, record: Mapping[str, Any], key: str) -> np.ndarray:
        """A finite number for each class."""
        return np.asarray_chkfinite(record[key], dtype=float).reshape(len(self.classes))


def known_rows(targets: np.ndarray) -> float:
    """As many whole rows as the known cells fill, so that a loss is their mean."""
    return float(np.count_nonzero(~np.isnan(targets)) / targets.shape[1])


def listed_weights(weights: Sequence[float], classes: Sequence[str]) -> np.ndarray:
    if len(weights) != len(classes):
        raise UserError(
            f"train.class_weights has {len(weights)} values for {len(classes)} classes."
        )
    return np.array(weights, dtype=float)

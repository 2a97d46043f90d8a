"""An output: a slice of the logits that gives one answer, and the rules that its kind follows.

A kind of output is a subclass of `Output`, listed in `registry.py`. It must write the abstract
methods. The others have defaults, which suit a number that the model gives as it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from finetune_app.core.config import TrainConfig
from finetune_app.core.errors import UserError, suggestion
from finetune_app.core.hardware import to_device
from finetune_app.data.labels.kind import Labels
from finetune_app.data.labels.spec import LabelSpec

Scores = dict[str, Any]
Weights = Mapping[str, torch.Tensor]
# Gives the fields of an image's prediction from its row of `values`.
Answerer = Callable[[np.ndarray], dict[str, Any]]


class Output(ABC):
    """An output sees only its own slice of the logits, (N, C), and its own targets.

    The targets are as `label_kind` holds them. A NaN among them is an unknown cell, which counts
    in no loss, fit or score.
    """

    kind: ClassVar[str]  # its name in the config and in stored records
    label_kind: ClassVar[type[Labels]]  # how its labels are read, held and counted
    metrics: ClassVar[tuple[str, ...]]  # the default one first
    about_outputs: ClassVar[str]  # for the model card
    lower_is_better: ClassVar[tuple[str, ...]] = ()  # among `metrics`
    # transformers' name for it. Under "regression" a pipeline gives the outputs as they are.
    problem_type: ClassVar[str] = "regression"
    is_number: ClassVar[bool] = False  # whether it gives measurements, and not probabilities
    keeps_logits: ClassVar[bool] = True  # whether `reduce` gives the logits as they are

    def __init__(self, classes: Sequence[str], name: str = "", span: slice | None = None) -> None:
        """A column of `multi_output` has a name and a span. Any other output has all the logits."""
        self.classes = list(classes)
        self.name = name
        self.is_column = span is not None
        self.span = span or slice(0, len(classes))
        self.select = self.metrics[0]  # its leading metric
        self.class_weights: Any = None  # what train.class_weights came to
        # `logits * scale + shift` is calibrated, or in the labels' units.
        self.scale = np.ones(len(classes))
        self.shift = np.zeros(len(classes))
        self.units: Units | None = None  # if it learns standardised targets

    # What every kind writes

    @abstractmethod
    def prepare(self, config: TrainConfig, targets: np.ndarray) -> list[str]:
        """Set up the loss for these training targets. Returns notes for the user."""

    @abstractmethod
    def loss_sum(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The training loss, summed over the rows."""

    @abstractmethod
    def scores(self, reduced: np.ndarray, targets: np.ndarray) -> Scores:
        """The plain loss, the number of samples, each of `metrics`, and details."""

    @abstractmethod
    def baseline_and_intervals(
        self, reduced: np.ndarray, targets: np.ndarray, groups: np.ndarray | None
    ) -> Scores:
        """What a reader needs beside the scores: `baseline`, `interval` and `never_right`.

        The baseline is what the best constant answer scores on these targets. In the intervals,
        the rows of one group count as one trial.
        """

    @abstractmethod
    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """How far each value is wrong, or 0. For a class, the confidence in the wrong answer."""

    @abstractmethod
    def review_labels(
        self, logits: np.ndarray, features: torch.Tensor, targets: np.ndarray
    ) -> "LabelReview":
        """Judge the labels by logits from models that never saw them."""

    @abstractmethod
    def answerer(self, options: "PredictOptions") -> Answerer:
        """Refuses options that do not apply."""

    @abstractmethod
    def describe(self, row: np.ndarray) -> str:
        """The default answer for a row of `values`, as text."""

    @abstractmethod
    def to_record(self) -> dict[str, Any]:
        """What turns its logits into answers, for the model folder."""

    @abstractmethod
    def restore(self, record: Mapping[str, Any]) -> None:
        """Take back what `to_record` stored."""

    # Defaults for training

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        """How much each row counts in a least-squares fit."""
        return np.ones(len(targets))

    def loss_weight(self, targets: np.ndarray) -> float:
        """What `loss_sum` is divided by, to make it the mean over the known cells."""
        return float(np.count_nonzero(~np.isnan(targets)) / targets.shape[1])

    def as_outputs(self, targets: np.ndarray) -> torch.Tensor:
        """What a least-squares fit should give for these targets, (N, C)."""
        return torch.tensor(targets, dtype=torch.float32)

    def link(
        self, fitted: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The scale and the shift that make logits of a least-squares fit's held-out outputs."""
        return torch.ones(len(self.classes)), torch.zeros(len(self.classes))

    # Defaults for scoring

    def reduce(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The logits, reduced to what `scores` needs. There is a row for each image."""
        return logits.float()

    def undefined_metrics(self, targets: np.ndarray) -> tuple[str, ...]:
        """Those that say nothing on these images."""
        return ()

    def expected_losses(self, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
        """What the logits `after` should lose against those `before`, whatever the labels."""
        return {}

    def label_text(self, target: np.ndarray) -> str:
        """An image's target as text."""
        return cells_text(self.classes, self.label_kind.numbers_among(self.classes), target)

    # Defaults that a kind with probabilities replaces

    def activate(self, rescaled: torch.Tensor) -> torch.Tensor:
        """From `logits * scale + shift` to `values`. It must export to ONNX."""
        return rescaled

    def calibrate(self, logits: np.ndarray, targets: np.ndarray) -> Scores | None:
        """Fit the calibration on held-out images, and give `error_before` and `error_after`.

        It assigns new arrays, because a copy of this output shares the old ones.
        """
        return None

    def calibration_error(self, reduced: np.ndarray, targets: np.ndarray) -> float | None:
        return None

    def doubt(self, values: np.ndarray) -> np.ndarray:
        """For each row, from 0 for a confident answer to 1 for a toss-up."""
        return np.zeros(len(values))

    def evidence(self, logits: torch.Tensor, index: int) -> torch.Tensor:
        """What speaks for one of its classes in each row, for a heat map."""
        return logits[:, index]

    def softmax_scale(self) -> float:
        """The calibration's factor if its classes compete in one softmax, and else 0."""
        return 0.0

    # Defaults that matter only to a column of `multi_output`

    @classmethod
    def suits(cls, column: str, classes: Sequence[str], label_spec: LabelSpec) -> bool:
        """Whether this column is of this kind. A column of numbers has no classes."""
        return False

    def from_cells(self, cells: torch.Tensor) -> torch.Tensor:
        """Its targets from its slice of the task's, in which a class is one-hot."""
        return cells

    def in_words(self) -> str:
        """Its kind, for the note that lists the columns."""
        return self.kind

    # The same for every kind

    def values(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities, or numbers in the labels' units."""
        return self.activate(torch.from_numpy(logits * self.scale + self.shift)).numpy()


@dataclass(frozen=True)
class PredictOptions:
    """How `predict` turns an image's values into its answer."""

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

    def check_names(self, classes: list[str]) -> None:
        for name in self.thresholds:
            if name not in classes:
                raise UserError(f"The model has no '{name}'. {suggestion(name, classes)}")

    def thresholds_for(self, classes: list[str], defaults: np.ndarray) -> np.ndarray:
        """Each class's threshold: the user's, or else its default."""
        self.check_names(classes)
        thresholds = defaults.copy()
        if self.threshold is not None:
            thresholds[:] = self.threshold
        for name, threshold in self.thresholds.items():
            thresholds[classes.index(name)] = threshold
        return thresholds


@dataclass(frozen=True)
class LabelReview:
    """What held-out predictions say of each image's label."""

    doubted: np.ndarray  # whether they disagree with it
    scores: np.ndarray  # from 0 to 1, and higher where the label is likelier to be wrong
    suggested: np.ndarray  # in the form of the targets


class DeviceArray:
    """A constant that is copied to each device once, so that no step waits for it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._tensors: dict[torch.device, torch.Tensor] = {}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._tensors:
            tensor = torch.tensor(self.array, dtype=torch.float32)
            self._tensors[device] = to_device(tensor, device)
        return self._tensors[device]


class Units:
    """Leads from standardised outputs back to the labels' units: `outputs * std + mean`."""

    def __init__(self, mean: np.ndarray, std: np.ndarray, is_folded: bool = False) -> None:
        self.mean = DeviceArray(mean)
        self.std = DeviceArray(std)
        self.is_folded = is_folded  # whether the head's weights already do it

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        return logits * self.std.on(logits.device) + self.mean.on(logits.device)

    def forward_hook(self, _module: object, _inputs: object, logits: torch.Tensor) -> torch.Tensor:
        return self.apply(logits)

    def fold(self, weights: Weights, layers: Sequence[str]) -> Weights:
        """The same weights, except that these linear layers give the labels' units."""
        return _rescaled(weights, layers, self.std.array, self.mean.array)

    def unfold(self, weights: Weights, layers: Sequence[str]) -> Weights:
        return _rescaled(weights, layers, 1 / self.std.array, -self.mean.array / self.std.array)


def _rescaled(
    weights: Weights, layers: Sequence[str], scale: np.ndarray, shift: np.ndarray
) -> Weights:
    """The same weights, except that these layers now give `output * scale + shift`."""
    changed = dict(weights)
    factor = torch.from_numpy(scale)
    for layer in layers:
        weight = weights[f"{layer}.weight"]
        bias = weights[f"{layer}.bias"]
        row_shape = [-1] + [1] * (weight.ndim - 1)  # the layer may be a convolution
        changed[f"{layer}.weight"] = (weight * factor.view(row_shape)).to(weight.dtype)
        changed[f"{layer}.bias"] = (bias * factor + torch.from_numpy(shift)).to(bias.dtype)
    return changed


def cells_text(classes: Sequence[str], numbers: np.ndarray, target: np.ndarray) -> str:
    """The flags of one row that say yes, and the measurements that are known."""
    is_shown = np.where(numbers, ~np.isnan(target), target > 0.5)
    texts = []
    for index in np.flatnonzero(is_shown).tolist():
        if numbers[index]:
            texts.append(f"{classes[index]}={target[index]:.6g}")
        else:
            texts.append(classes[index])
    return ", ".join(texts)


def named_values(classes: Sequence[str], row: np.ndarray) -> dict[str, float]:
    """Nine digits are all that a float32 holds."""
    return {name: float(f"{value:.9g}") for name, value in zip(classes, row, strict=True)}


def listed_weights(weights: Sequence[float], classes: Sequence[str]) -> np.ndarray:
    if len(weights) != len(classes):
        raise UserError(
            f"train.class_weights has {len(weights)} values for {len(classes)} classes."
        )
    return np.array(weights, dtype=float)


def stored_row(numbers: Any, classes: Sequence[str]) -> np.ndarray:
    """Raises a ValueError unless a record has a finite number for each class."""
    return np.asarray_chkfinite(numbers, dtype=float).reshape(len(classes))

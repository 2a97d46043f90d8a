"""What a model folder keeps so that it can be updated: its history, and its images' features."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from finetune_app.core.files import replacing
from finetune_app.data.labels.kind import Labels
from finetune_app.data.sources.files import GROUP_KEYS
from finetune_app.tasks.moments import Moments
from finetune_app.tasks.predictions import Predictions

FEATURES = "features.npz"


def _no_marks() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class History:
    """What the model learned its classes from, together with the models that it is an update of."""

    # The keys of `data` for each place, with the `classes` that it was read for. The latest leads.
    sources: list[dict[str, Any]] = field(default_factory=list)
    flip: bool | None = None  # augment.flip
    marks: np.ndarray = field(default_factory=_no_marks)  # of the training and validation images
    held_out_marks: np.ndarray = field(default_factory=_no_marks)  # which at most its head learned
    names: np.ndarray | None = None  # the head that `zero-shot` made for its first classes

    @property
    def grouping(self) -> dict[str, Any]:
        """The keys of `data` that gave the latest images their groups."""
        latest = self.sources[0] if self.sources else {}
        return {key: latest[key] for key in GROUP_KEYS if latest.get(key)}

    def to_arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {
            "history": json.dumps({"sources": self.sources, "flip": self.flip}),
            "history_marks": self.marks,
            "history_held_out_marks": self.held_out_marks,
        }
        return arrays if self.names is None else arrays | {"history_names": self.names}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        if "history" not in arrays:
            return cls()
        return cls(
            **json.loads(str(arrays["history"])),
            marks=arrays["history_marks"],
            held_out_marks=arrays["history_held_out_marks"],
            names=arrays.get("history_names"),
        )


class HeldOut(NamedTuple):
    """A row for each of some held-out images, on which a later head is scored and calibrated."""

    features: np.ndarray
    targets: np.ndarray
    groups: np.ndarray
    marks: np.ndarray
    pixels: np.ndarray  # the statistics that novelty reads
    is_refitted: np.ndarray  # whether the shipped head learned it, so that a later one may too
    was_learned: np.ndarray  # by the body, which makes its score optimistic


class StoredFeatures(NamedTuple):
    """Of the images that the model learned from, as its last layer takes them."""

    train: Moments
    train_pixels: np.ndarray  # of a sample
    held_out: HeldOut

    def save(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"train_pixels": self.train_pixels}
        arrays |= {f"train_{name}": array for name, array in self.train._asdict().items()}
        arrays |= {f"held_out_{name}": array for name, array in self.held_out._asdict().items()}
        # As in `Moments`, so that 16 bits hold them. An outlier past their range loses little.
        features = (self.held_out.features / self.train.spread).clip(-6e4, 6e4)
        arrays["held_out_features"] = features.astype(np.float16)
        with replacing(folder / FEATURES) as scratch:
            np.savez_compressed(scratch, **arrays)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        if not (folder / FEATURES).is_file():
            return None
        with np.load(folder / FEATURES) as arrays:
            train = Moments(*(arrays[f"train_{name}"] for name in Moments._fields))
            held_out = HeldOut(*(arrays[f"held_out_{name}"] for name in HeldOut._fields))
            held_out = held_out._replace(features=held_out.features * train.spread)
            return cls(train, arrays["train_pixels"], held_out)


@dataclass(frozen=True)
class GoneImages:
    """Stored features in the place of images, for a run that fits a head to them and to others.

    Their `indices` are below 0, as they have no place in the run's source.
    """

    stored: StoredFeatures
    train: Predictions
    validation: Predictions  # its rows are those of `stored.held_out`

    @classmethod
    def of(cls, stored: StoredFeatures, old_classes: list[str], new: Labels) -> Self:
        """With their targets as the `new` labels hold them, and groups that none of those is in."""
        held_out = stored.held_out

        def as_new(targets: np.ndarray) -> np.ndarray:
            old = replace(new, classes=old_classes, targets=targets)
            return old.renamed({name: name for name in old_classes}, new.classes).targets

        first_group = len(new.targets)
        validation = Predictions(
            indices=-1 - np.arange(len(held_out.targets)),
            targets=as_new(held_out.targets),
            groups=first_group + np.unique(held_out.groups, return_inverse=True)[1],
            features=torch.from_numpy(held_out.features),
        )
        numbers = len(validation) + np.arange(len(stored.train.targets))
        train = Predictions(
            indices=-1 - numbers,
            targets=as_new(stored.train.targets),
            groups=first_group + numbers,
            features=stored.train.rows(),
        )
        return cls(stored, train, validation)

"""Scores for predictions, the same during training and in `finetune-app evaluate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def score(truth: ArrayLike, predicted: ArrayLike, classes: Sequence[str]) -> dict[str, Any]:
    """The confusion matrix has a row per true class and a column per predicted one."""
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    np.add.at(confusion, (np.asarray(truth), np.asarray(predicted)), 1)
    correct, samples, claimed = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    recall, precision = correct / samples.clip(min=1), correct / claimed.clip(min=1)
    return {
        "accuracy": float(correct.sum() / samples.sum()),
        "balanced_accuracy": float(recall[samples > 0].mean()),
        "samples": int(samples.sum()),
        "per_class": {
            name: {"precision": float(p), "recall": float(r), "samples": int(n)}
            for name, p, r, n in zip(classes, precision, recall, samples, strict=True)
        },
        "confusion_matrix": confusion.tolist(),
    }

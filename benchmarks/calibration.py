"""The calibration error of single-label runs on test images, which no fit has seen.

python benchmarks/calibration.py RUN [RUN ...]

Each run must have trained on class folders with a test split. Run it from where they were started.
"""

import json
import sys
from pathlib import Path

import numpy as np
import yaml

from finetune_app.data.images.formats import read_file
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks.calibration import calibration_error


def logits_and_targets(run, predictor, split):
    root = Path(yaml.safe_load((run / "config.yaml").read_text())["data"]["root"])
    images = json.loads((run / "dataset.json").read_text())["images"]
    labels = {root / name: label for name, (own, label, _) in images.items() if own == split}
    logits = [row for _, row in predictor.rows(predictor.logits, labels, read_file)]
    return np.stack(logits), np.array(list(map(predictor.task.classes.index, labels.values())))


def measure(task, logits, targets):
    probabilities = task.values(logits)
    error = calibration_error(probabilities.max(1), probabilities.argmax(1) == targets)
    loss = -np.log(probabilities[np.arange(len(targets)), targets]).mean()
    return f"error {error:.1%}, loss {loss:.3f}"


for run in map(Path, sys.argv[1:]):
    predictor = Predictor.open(run, trust_code=False, batch_size=32, precision="fp32")
    task, test = predictor.task, logits_and_targets(run, predictor, "test")
    task.scale = np.ones_like(task.scale)
    before = measure(task, *test)
    fitted = task.calibrate(*logits_and_targets(run, predictor, "validation"))
    print(
        f"{run.name}: {len(test[1])} test images, temperature {fitted['temperature']:.2f}; "
        f"before: {before}; after: {measure(task, *test)}",
        flush=True,
    )

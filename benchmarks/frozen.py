"""The baseline that a user would write: a frozen backbone under scikit-learn's ridge head.

It has no time limit, and leaves its test scores in run/summary.json.
"""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def main(data: Path, name: str, size: int) -> None:
    model = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
    squash = {"input_size": (3, size, size), "crop_pct": 1.0, "crop_mode": "squash"}
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | squash)

    @torch.no_grad()
    def features(split: str) -> tuple[np.ndarray, list[int]]:
        images = ImageFolder(data / split, transform)
        rows = [model.forward_features(x).mean((2, 3)) for x, _ in DataLoader(images, 16)]
        return torch.cat(rows).numpy(), images.targets

    (train, labels), (test, truth) = features("train"), features("test")
    mean, spread = train.mean(0), train.std(0) + train.std(0).mean() / 10
    head = RidgeClassifierCV(np.logspace(0, 5, 11), class_weight="balanced")
    answers = head.fit((train - mean) / spread, labels).predict((test - mean) / spread)
    scores = {"balanced_accuracy": balanced_accuracy_score(truth, answers)}
    Path("run").mkdir()
    Path("run/summary.json").write_text(json.dumps({"test": scores}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

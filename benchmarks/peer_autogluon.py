"""AutoGluon with ResNet-18 at 128 px, in a given time. It leaves its test accuracy in summary.json.

It needs an environment of its own, as its pins clash with ours:
pip install autogluon.multimodal==1.6.3 'setuptools<80'; pip install torch==2.14.1 torchvision
"""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
import timm
import torch
from autogluon.multimodal import MultiModalPredictor

MODEL, IMAGE_SIZE, BATCH_SIZE = "resnet18.a1_in1k", 128, 32
# An epoch against its bare steps: a fifth of the images is held out, and loading and scoring add.
EPOCH_COST = 1.15


def listing(folder: Path) -> pd.DataFrame:
    files = sorted(folder.glob("*/*"))
    return pd.DataFrame({"image": map(str, files), "label": [f"c{f.parent.name}" for f in files]})


def seconds_for_an_image() -> float:
    model, images = timm.create_model(MODEL), torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)
    for _ in range(2):  # the first warms up
        started = time.perf_counter()
        model(images).sum().backward()
    return (time.perf_counter() - started) / BATCH_SIZE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and test/")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, required=True, help="for its fit alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    training, test = listing(options.data / "train"), listing(options.data / "test")
    # Its defaults, a batch of 128 over 20 epochs at 1e-4, would hardly leave the warm-up.
    epochs = options.seconds / (EPOCH_COST * len(training) * seconds_for_an_image())
    settings = {
        "model.timm_image.checkpoint_name": MODEL,
        "model.timm_image.image_size": IMAGE_SIZE,
        "env.batch_size": BATCH_SIZE,
        "env.per_gpu_batch_size": BATCH_SIZE,
        "env.num_workers": 0,
        "env.num_workers_inference": 0,
        "optim.lr": 0.002,
        "optim.max_epochs": max(1, round(epochs)),
    }
    predictor = MultiModalPredictor("label", path=str(options.output))
    predictor.fit(
        training, time_limit=round(options.seconds), hyperparameters=settings, seed=options.seed
    )
    right = predictor.predict(test[["image"]]) == test["label"]
    scores = {
        "accuracy": right.mean(),
        "balanced_accuracy": right.groupby(test["label"]).mean().mean(),
    }
    (options.output / "summary.json").write_text(json.dumps({"test": scores}))


if __name__ == "__main__":
    main()

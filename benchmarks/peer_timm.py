"""The loop that a user would write from timm's parts, with its usual fine-tuning recipe.

AdamW with layer decay, a cosine with warm-up, drop path, RandAugment, random erasing, label
smoothing and an average of the weights. Mixup is left out and crops keep half of an image or more,
as is usual for so few images. DATA has train/ and validation/. It prints the error of the last
weights and of their average, as JSON.
"""

import argparse
import json
from pathlib import Path

import timm
import torch
from timm.data import create_transform
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

DROP_PATH = 0.1
# How timm's layer decay finds the blocks of transformers' DINOv2.
DINOV2_LAYERS = {
    "stem": r"^dinov2\.embeddings",
    "blocks": [(r"^dinov2\.encoder\.layer\.(\d+)", None), (r"^dinov2\.layernorm", (99999,))],
}


def create_model(name: str, classes: int) -> tuple[nn.Module, float]:
    """The model, and the layer decay that is usual for its kind."""
    if "dinov2" not in name:
        return timm.create_model(name, True, num_classes=classes, drop_path_rate=DROP_PATH), 0.9
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        name, num_labels=classes, drop_path_rate=DROP_PATH
    )
    layers = model.dinov2.encoder.layer
    for depth, layer in enumerate(layers):  # it rises with depth in timm, and not in transformers
        layer.drop_path.drop_prob = DROP_PATH * depth / (len(layers) - 1)
    model.group_matcher = lambda coarse=False: DINOV2_LAYERS
    model.register_forward_hook(lambda _model, _inputs, output: output.logits)
    return model, 0.75


@torch.no_grad()
def error_of(model: nn.Module, images: ImageFolder) -> float:
    model.eval()
    wrong = sum(int((model(x).argmax(1) != y).sum()) for x, y in DataLoader(images, 32))
    return wrong / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", help="timm's name, or a DINOv2 on the hub")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    timm.utils.random_seed(options.seed)

    augment = create_transform(
        options.size,
        is_training=True,
        scale=(0.5, 1.0),
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
        interpolation="bicubic",
    )
    squash = create_transform(options.size, crop_pct=1, crop_mode="squash", interpolation="bicubic")
    train = ImageFolder(options.data / "train", augment)
    validation = ImageFolder(options.data / "validation", squash)

    model, layer_decay = create_model(options.model, len(train.classes))
    model.train().to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(
        model, "adamw", options.lr, weight_decay=0.05, layer_decay=layer_decay, fused=True
    )
    scheduler = CosineLRScheduler(optimizer, options.steps, warmup_t=options.steps // 10)
    average = ModelEmaV3(model, decay=0.999, use_warmup=True)
    criterion = LabelSmoothingCrossEntropy(0.1)
    sampler = RandomSampler(train, num_samples=options.steps * options.batch)

    for step, (images, labels) in enumerate(DataLoader(train, options.batch, sampler=sampler)):
        scheduler.step(step + 1)
        criterion(model(images.contiguous(memory_format=torch.channels_last)), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update(model, step=step + 1)
    errors = {"last": error_of(model, validation), "average": error_of(average.module, validation)}
    print(json.dumps(errors))


if __name__ == "__main__":
    main()

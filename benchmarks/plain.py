"""What a user would write in the place of each command, with timm and scikit-learn alone.

python benchmarks/plain.py JOB MODEL IMAGES

MODEL is a model folder with timm's own head, and IMAGES has class folders.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_pil_image


def load_model(folder: Path) -> nn.Module:
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _loader(model: nn.Module, images: Path, batch_size: int = 32) -> DataLoader:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return DataLoader(ImageFolder(images, transform), batch_size)


@torch.inference_mode()
def predict(model: nn.Module, images: Path) -> np.ndarray:
    batches = [model(inputs).softmax(1) for inputs, _ in _loader(model, images)]
    return torch.cat(batches).numpy()


@torch.inference_mode()
def embed(model: nn.Module, images: Path) -> np.ndarray:
    batches = []
    for inputs, _ in _loader(model, images):
        batches.append(model.forward_head(model.forward_features(inputs), pre_logits=True))
    return torch.cat(batches).numpy()


def evaluate(model: nn.Module, images: Path) -> str:
    from sklearn.metrics import classification_report

    return classification_report(ImageFolder(images).targets, predict(model, images).argmax(1))


def compare(model: nn.Module, images: Path) -> object:
    """The model against itself, as what that costs does not depend on the weights."""
    from scipy.stats import bootstrap

    truth = ImageFolder(images).targets
    old, new = (predict(model, images).argmax(1) == truth for _ in range(2))
    return bootstrap([new.astype(float) - old], np.mean, n_resamples=1000, method="percentile")


def train(model: nn.Module, images: Path) -> object:
    from sklearn.linear_model import RidgeClassifierCV

    head = RidgeClassifierCV(np.logspace(0, 5, 11))
    return head.fit(embed(model, images), ImageFolder(images).targets)


def suggest(model: nn.Module, images: Path) -> np.ndarray:
    from sklearn.cluster import KMeans

    return KMeans(50, random_state=0).fit_transform(embed(model, images)).argmin(0)


def explain(model: nn.Module, images: Path) -> None:
    """Grad-CAM."""
    for number, (inputs, _) in enumerate(_loader(model, images, batch_size=1)):
        with torch.no_grad():
            maps = model.forward_features(inputs)
        [gradient] = torch.autograd.grad(model.forward_head(maps.requires_grad_()).max(), maps)
        heat = (gradient.mean((2, 3), keepdim=True) * maps).sum(1).relu().detach()
        to_pil_image(heat / heat.max().clamp(min=1e-9)).resize((256, 256)).save(f"{number}.png")


def export(model: nn.Module, images: Path) -> None:
    inputs, _ = next(iter(_loader(model, images, batch_size=2)))
    torch.onnx.export(model, (inputs,), "plain.onnx", dynamic_shapes=({0: "batch"},))


if __name__ == "__main__":
    job, folder, images = sys.argv[1:]
    globals()[job](load_model(Path(folder)), Path(images))

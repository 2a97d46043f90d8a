"""The peer: finetuning-scheduler with channels-last, fused AdamW and bf16 where the CPU has it.

It needs the peers extra, and writes its validations to events.jsonl, as finetune-app does.
"""

import argparse
import json
import time
from pathlib import Path

import lightning
import timm
import torch
from finetuning_scheduler import FinetuningScheduler
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

HEAD_LR, EPOCHS, IMAGE_SIZE, BATCH_SIZE = 3e-3, 7, 128, 32


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int, events: Path) -> None:
        super().__init__()
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
        self.model = model.to(memory_format=torch.channels_last)
        self.events = events
        self.hits: list[torch.Tensor] = []

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        logits = self(batch[0])
        self.log("val_loss", functional.cross_entropy(logits, batch[1]))
        self.hits.append(logits.argmax(1) == batch[1])

    def on_validation_epoch_end(self) -> None:
        accuracy = torch.cat(self.hits).double().mean().item()
        self.hits.clear()
        event = {"event": "validation", "step": self.global_step, "time": time.time()}
        with self.events.open("a") as file:
            print(json.dumps(event | {"accuracy": accuracy}), file=file)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trainable, lr=HEAD_LR, fused=True)


def loader(folder: Path, *geometry: v2.Transform, shuffle: bool) -> DataLoader:
    normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    steps = v2.Compose([*geometry, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalize])
    # On two cores, loader workers only take time from the convolutions.
    return DataLoader(datasets.ImageFolder(folder, steps), BATCH_SIZE, shuffle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and validation/")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--schedule", default=Path(__file__).with_name("peer_schedule.yaml"))
    options = parser.parse_args()

    lightning.seed_everything(options.seed)
    bicubic = v2.InterpolationMode.BICUBIC
    crop = v2.RandomResizedCrop(IMAGE_SIZE, scale=(0.6, 1), interpolation=bicubic)
    training = loader(options.data / "train", crop, v2.RandomHorizontalFlip(), shuffle=True)
    centre = v2.Resize(int(IMAGE_SIZE / 0.95), bicubic), v2.CenterCrop(IMAGE_SIZE)
    validation = loader(options.data / "validation", *centre, shuffle=False)
    options.output.mkdir(parents=True)
    scheduler = FinetuningScheduler(
        ft_schedule=str(options.schedule), epoch_transitions_only=True, restore_best=False
    )
    lightning.Trainer(
        accelerator="cpu",
        # Emulated bf16 is slower than fp32, and would flatter finetune-app.
        precision="bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "32-true",
        max_epochs=EPOCHS,
        callbacks=[scheduler],
        default_root_dir=options.output,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    ).fit(
        Classifier(len(training.dataset.classes), options.output / "events.jsonl"),
        training,
        validation,
    )


if __name__ == "__main__":
    main()

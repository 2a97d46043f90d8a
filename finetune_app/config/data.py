"""The `data` and `augment` keys."""

from dataclasses import dataclass, field
from typing import Any

from finetune_app.config.fields import NOT_NEGATIVE, POSITIVE, between, one_of, setting
from finetune_app.runtime.errors import UserError


@dataclass
class DataConfig:
    """Where the images and their labels are, and how they are read."""

    source: str = setting("digits", one_of("digits", "folder", "csv", "torchvision"))
    # The folder of images. Default for a label file: its own folder.
    root: str | None = None
    # A library's name for the data set, and arguments for its loader.
    name: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    # The label file, and its columns where their headers are not usual ones.
    labels: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    # Whether the label file has a header row, and its Python codec.
    header: bool = True
    encoding: str = "utf-8"
    # Labels that differ only in letter case are refused, kept apart or merged.
    label_case: str = setting("check", one_of("check", "keep", "merge"))
    # The side of the model's input. Default: the weights' own.
    image_size: int | None = setting(None, between(8, 2048))
    # Images in a step, over all ranks and accumulation steps.
    batch_size: int = setting(32, POSITIVE)
    # Held out when the data has no validation split.
    validation_fraction: float = setting(0.2, between(0.001, 0.9))
    # Train without the images that cannot be read, in place of stopping.
    skip_unreadable: bool = False
    # Decoding threads for each rank. Default: the cores, shared out.
    workers: int | None = setting(None, NOT_NEGATIVE)

    def check(self) -> None:
        if self.source == "folder" and not self.root:
            raise UserError("Name the folder of photos with data.root=.")
        if self.source == "csv" and not self.labels:
            raise UserError("Name the label file with data.labels=.")
        if self.source == "torchvision" and not self.name:
            raise UserError("Name the torchvision data set with data.name=.")
        if self.labels and self.source != "csv":
            raise UserError("data.labels is read only with data=csv.")
        if self.root and self.source == "digits":
            raise UserError(
                "data.root would be ignored: add +experiment=folder or data=folder to train on it."
            )


@dataclass
class AugmentConfig:
    """The random changes to a training image."""

    # The least share of the image that a crop keeps, and its largest change of shape.
    min_area: float = setting(0.6, between(0.01, 1))
    max_aspect: float = setting(1.33, between(1, 4))
    # Mirror half of the images.
    flip: bool = True
    # The largest rotation, in degrees.
    rotate: float = setting(0.0, between(0, 180))
    # The largest change of brightness and contrast.
    jitter: float = setting(0.2, between(0, 1))
    # Cycle through this many fixed views in uncached phases too.
    views: int | None = setting(None, POSITIVE)

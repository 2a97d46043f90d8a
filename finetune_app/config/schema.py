"""The whole config of a run, and the keys that say where it keeps things."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from finetune_app.config.data import AugmentConfig, DataConfig
from finetune_app.config.engine import EngineConfig, WrapConfig
from finetune_app.config.fields import (
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    Limit,
    between,
    one_of,
    section,
    setting,
    with_value,
)
from finetune_app.config.model import ModelConfig
from finetune_app.config.thaw import ThawConfig
from finetune_app.config.tracker import TrackerConfig
from finetune_app.config.train import TaskConfig, TrainConfig
from finetune_app.runtime.errors import UserError


@section
class RunConfig:
    """Where a run is kept, and what it may use."""

    # The run folder. Name it again to resume. Default: runs/DATE_TIME-ID.
    dir: str | None = None
    # Stop here, validate and write everything. The learning rates are not affected.
    max_steps: int | None = setting(None, POSITIVE)
    # A wall-clock budget, from process start to the report and over resumes. Downloads are free.
    minutes: float | None = setting(None, POSITIVE)
    # CPU threads for each rank. Default: the cores, shared out.
    threads: int | None = setting(None, POSITIVE)


@section
class SearchConfig:
    """The candidates that are compared on a sample of the images, before training starts."""

    # For model=auto: timm names, Hugging Face hub ids or folders, in the order of trying.
    # Default: see search/backbones.py.
    models: list[str] = field(default_factory=list)
    # Used where data.image_size is not set.
    image_sizes: list[int] = setting(
        [],
        Limit(lambda sizes: all(8 <= n <= 2048 for n in sizes), "a list of sizes from 8 to 2048"),
    )
    # Turn augment.flip off where the images can be told from their mirrors.
    flip: bool = False


@section
class DistillConfig:
    """The trained model that this one learns from."""

    # A model folder with the same task and classes.
    teacher: str | None = None
    # A folder of images without labels, at any depth.
    unlabelled: str | None = None
    # How many of those the teacher answers. Default: all, or what fits into 60% of run.minutes.
    images: int | None = setting(None, NOT_NEGATIVE)
    # How much an image's own label counts beside the teacher's answer. 0 ignores the labels.
    label_weight: float = setting(1.0, between(0, 100))
    # Let a teacher whose _target_ is a function call it.
    trust_code: bool = False

    def check(self) -> None:
        if self.teacher == "" or (self.unlabelled and not self.teacher):
            raise UserError("Name the trained model to learn from with distill.teacher=.")
        if self.images and not self.unlabelled:
            raise UserError("distill.images needs a folder of images in distill.unlabelled.")


@section
class CacheConfig:
    """The decoded images and trunk activations that runs share on a node's disk."""

    dir: str = "${oc.env:XDG_CACHE_HOME,'~/.cache'}/finetune-app"
    # The disk budget.
    max_gb: float = setting(20.0, NOT_NEGATIVE)
    # Whether to cache the frozen trunk, and for how many augmented views of each image.
    trunk: str = setting("auto", SWITCH)
    views: int = setting(2, POSITIVE)

    def __post_init__(self) -> None:
        vars(self)["trunk"] = self.trunk.lower()  # YAML's true arrives as "True"


@section
class CheckpointConfig:
    """How often a run saves, besides at the end of each phase, and how many saves it keeps."""

    every_steps: int = setting(1000, POSITIVE)
    every_minutes: float = setting(10.0, POSITIVE)
    keep: int = setting(2, POSITIVE)


@section
class Config:
    """Every setting of one run: its request, as typed, or its plan, with each `auto` resolved."""

    # For the new head, the split, the batches, augmentation and dropout.
    seed: int = setting(0, between(0, 2**32 - 1))
    # auto is bf16 where the hardware has it; else fp16 on a GPU and fp32 on a CPU.
    precision: str = setting("auto", one_of("auto", "fp32", "bf16", "fp16"))
    run: RunConfig = field(default_factory=RunConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    wrap: WrapConfig = field(default_factory=WrapConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    thaw: ThawConfig = field(default_factory=ThawConfig)
    # The optimizer's _target_, its base rate lr, and other arguments for its constructor.
    optim: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy with these dotted keys changed."""
        config = self
        for key, value in values.items():
            config = with_value(config, key, value)
        return config

    @property
    def needs_search(self) -> bool:
        sizes_are_open = bool(self.search.image_sizes) and not self.data.image_size
        return sizes_are_open or self.model.name == "auto"

    def check(self) -> None:
        if self.model.name == "auto" and (self.model.weights or self.model._target_):
            raise UserError("model=auto picks published weights. Name your model with model=.")
        if self.distill.teacher and self.train.refit.lower() == "true":
            raise UserError("train.refit=true would fit the head without distill.teacher.")
        if self.distill.teacher and self.data.folds:
            raise UserError(
                "data.folds cannot go with distill.teacher: the teacher would pass on the labels "
                "of each held-out fold. Drop data.folds, and score the student on a test split."
            )
        if self.train.mixup and self.cache.trunk == "true":
            raise UserError("train.mixup blends pixels, so it cannot go with cache.trunk=true.")

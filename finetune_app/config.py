"""The typed schema of a run's config. docs/configuration.md explains each key."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunConfig:
    dir: str | None = None
    max_steps: int | None = None
    threads: int | None = None


@dataclass
class ModelConfig:
    library: str = "timm"
    name: str | None = None
    _target_: str | None = None
    pretrained: bool = True
    weights: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class WrapConfig:
    policy: str = "stages"
    min_parameters: int = 1_000_000


@dataclass
class EngineConfig:
    name: str = "auto"
    sharding: str = "full"
    shard_size: int | None = None
    cpu_offload: bool = False
    activation_checkpointing: bool = False
    compile: bool = False


@dataclass
class PhaseConfig:
    name: str | None = None
    thaw: list[str] = field(default_factory=list)
    freeze: list[str] = field(default_factory=list)
    steps: int | None = None
    epochs: float | None = None
    until_epoch: int | None = None
    min_steps: int = 1
    patience: int | None = None
    lr: float | None = None
    lr_scale: float = 1.0
    restore_best: bool = False
    optim: dict[str, Any] | None = None
    views: int | None = None


@dataclass
class ThawConfig:
    phases: list[PhaseConfig] = field(default_factory=list)
    file: str | None = None
    stretch: float = 1.0
    shape: str = "constant"
    shape_over: str = "run"
    warmup_steps: int = 0
    depth_decay: float = 1.0
    monitor: str = "loss"
    min_delta: float = 0.0
    max_epochs: int = 10
    audit: bool = True


@dataclass
class DataConfig:
    source: str = "digits"
    root: str | None = None
    name: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    labels: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    header: bool = True
    encoding: str = "utf-8"
    label_case: str = "check"
    image_size: int | None = None
    batch_size: int = 32
    validation_fraction: float = 0.2
    skip_unreadable: bool = False
    workers: int | None = None


@dataclass
class AugmentConfig:
    min_area: float = 0.6
    max_aspect: float = 1.33
    flip: bool = True
    rotate: float = 0.0
    jitter: float = 0.2
    views: int | None = None


@dataclass
class TrainConfig:
    accumulate: int = 1
    clip_norm: float | None = None
    label_smoothing: float = 0.0
    class_weights: Any = None
    mixup: float = 0.0
    update_batchnorm: str = "thawed"
    sync_batchnorm: bool = False
    max_skipped: int = 10
    validate_every_epochs: float = 1.0
    log_every_steps: int = 10


@dataclass
class CacheConfig:
    dir: str = "${oc.env:XDG_CACHE_HOME,'~/.cache'}/finetune-app"
    max_gb: float = 20.0
    trunk: str = "auto"
    views: int = 2


@dataclass
class CheckpointConfig:
    every_steps: int = 1000
    every_minutes: float = 10.0
    keep: int = 2


@dataclass
class TrackerConfig:
    name: str = "wandb"
    project: str = "${oc.env:WANDB_PROJECT,finetune-app}"
    entity: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    offline: bool = False
    timeout: float = 30.0
    system_metrics: bool = False
    upload_model: bool = False
    upload_images: bool = False


@dataclass
class Config:
    seed: int = 0
    precision: str = "auto"
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    wrap: WrapConfig = field(default_factory=WrapConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    thaw: ThawConfig = field(default_factory=ThawConfig)
    optim: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that users type."""
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix.removesuffix("."): tree}
    branches = (flatten(branch, f"{prefix}{key}.") for key, branch in tree.items())
    return {key: value for branch in branches for key, value in branch.items()}

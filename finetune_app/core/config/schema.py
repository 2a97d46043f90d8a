"""The keys of a run's config, other than `data` and `augment`, and the check of their limits."""

from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from typing import Any

from finetune_app.core.config.data import AugmentConfig, DataConfig
from finetune_app.core.config.fields import (
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    Limit,
    auto_or,
    between,
    one_of,
    section,
    setting,
    with_value,
)
from finetune_app.core.errors import UserError

DEFAULT_MODEL = "resnet18.a1_in1k"  # timm's


@section
class LoraConfig:
    """The adapters that a model gets when its schedule thaws `lora`."""

    # The width of an adapter's bottleneck.
    rank: int = setting(8, between(1, 1024))
    # An adapter's output is multiplied by alpha / rank.
    alpha: float = setting(16.0, POSITIVE)
    # Names or globs of the layers to adapt. Default: in each stage between the stem and the head,
    # the linear layers, or the convolutions where it has none.
    layers: list[str] = field(default_factory=list)


@section
class ModelConfig:
    """Which network to fine-tune, and where its weights come from."""

    # The library that builds the model: timm, torchvision or huggingface.
    library: str = "timm"
    # The library's name for it, such as resnet50.a1_in1k, a hub id or a local folder.
    name: str | None = None
    # Your own class or function, in place of a library's model.
    _target_: str | None = None
    # False asks for a random start.
    pretrained: bool = True
    # A local file of weights, or a model folder.
    weights: str | None = None
    # Keep that model's classes and what it knows of them, as +experiment=update does.
    update: bool = False
    # Arguments for the model's constructor.
    args: dict[str, Any] = field(default_factory=dict)
    # pooled is the library's own head, depths one head on several pooled stages, grid the same with
    # an image's quarters apart, and patches a head on every position. auto is pooled, unless a
    # search or the folder in `weights` differs.
    head_type: str = "auto"
    # Under patches, larger images go through in tiles. Default: 768, or 448 for a transformer.
    tile_size: int | None = setting(None, between(16, 4096))
    # Your own division into stages: each stage's modules, from the stem to the head.
    stages: dict[str, list[str]] = field(default_factory=dict)
    # Names or globs of stored weights that may be left over, such as a pretraining decoder's.
    ignore_weights: list[str] = field(default_factory=list)
    # Let stages and `all` thaw the parameters on which the model set requires_grad=False.
    thaw_fixed: bool = False
    lora: LoraConfig = field(default_factory=LoraConfig)

    def check(self) -> None:
        if self.update and not self.weights:
            raise UserError("Name the model to update with model.weights=.")
        may_stay_open = self.weights and self.library == "timm"  # as under model=default
        if not (self.name or self._target_ or may_stay_open):
            raise UserError(
                "Name the model with model.name=, or your own class with model._target_=."
            )
        if self.weights and not self.pretrained:
            raise UserError("model.weights would be ignored, because model.pretrained is false.")


@section
class WrapConfig:
    """Which modules become FSDP units."""

    # Set by the `wrap` group.
    policy: str = setting("stages", one_of("stages", "blocks", "size", "root"))
    # The smallest unit under the size policy.
    min_parameters: int = setting(1_000_000, POSITIVE)


@section
class EngineConfig:
    """How the model is spread over the ranks. This changes a step only in its rounding."""

    # auto is single in one process, and fsdp1 in several.
    name: str = setting("auto", one_of("auto", "fsdp1", "fsdp2", "ddp", "single"))
    # grad_op keeps units gathered until their backward pass; hybrid shards within groups.
    sharding: str = setting("full", one_of("full", "grad_op", "hybrid"))
    # The ranks in one such group. Default: a node's.
    shard_size: int | None = setting(None, POSITIVE)
    # Whether frozen FSDP units stay gathered on every rank, which saves communication. auto: if
    # they fill at most an eighth of a rank's memory, and without cpu_offload.
    keep_frozen: str = setting("auto", SWITCH)
    # What FSDP sends. auto is the 16-bit type under bf16 or fp16.
    communication: str = setting("auto", one_of("auto", "fp32"))
    # Keep shards and optimizer state in host memory.
    cpu_offload: bool = False
    # Recompute each block in the backward pass. BatchNorm still updates once.
    activation_checkpointing: bool = False
    # Compile each block with torch.compile, again after each thaw. Needs a C++ compiler.
    compile: bool = False


@section
class PhaseConfig:
    """A stretch of training during which the same parameters are trainable."""

    # Shown on the console and in the report.
    name: str | None = None
    # What becomes trainable, beside what already is: stages, `all`, `top:25%`, `lora` or names.
    thaw: list[str] = field(default_factory=list)
    # What is then frozen again.
    freeze: list[str] = field(default_factory=list)
    # The length in steps. Give exactly one of `steps`, `epochs` and `until_epoch`.
    steps: int | None = setting(None, POSITIVE)
    # The length in epochs, which may be a fraction.
    epochs: float | None = setting(None, POSITIVE)
    # The epoch at which it ends, counted from the start of the run.
    until_epoch: int | None = setting(None, POSITIVE)
    # A lower bound on the length, for small data sets. Without `patience`, the validations of its
    # epochs are spread over these steps.
    min_steps: int = setting(1, POSITIVE)
    # End after this many validations without a gain in thaw.monitor.
    patience: int | None = setting(None, POSITIVE)
    # The rate of what this phase thaws, now and later. Default: the optimizer's. Where it thaws
    # nothing new, the rate of what it names, or of everything trainable.
    lr: float | None = setting(None, NOT_NEGATIVE)
    # Multiplies every rate during this phase.
    lr_scale: float = setting(1.0, NOT_NEGATIVE)
    # As the last phase, it is left out unless the one before has reached thaw.least_gain.
    optional: bool = False
    # First go back to the best weights so far.
    restore_best: bool = False
    # Switch to this optimizer, with fresh state, from this phase on.
    optim: dict[str, Any] | None = None
    # Replaces cache.views in this phase.
    views: int | None = setting(None, POSITIVE)
    # Fit the head directly to the frozen features, by ridge regression, in one step. With auto,
    # the length above applies only where that cannot be done.
    solve: str = setting("false", SWITCH)
    # Score and keep the phase's last model under a head that is fitted directly to its features.
    # A later phase goes on with the head that the steps trained.
    refit_head: bool = False


@section
class ThawConfig:
    """The schedule: its phases, and the curve of their learning rates."""

    # A list of phases, each with the keys below. Set by the `thaw` group.
    phases: list[PhaseConfig] = field(default_factory=list)
    # auto keeps the first phase, and chooses the others as the run goes.
    planner: str = setting("fixed", one_of("fixed", "auto"))
    # The share of the validation loss that a phase must take off for an optional one to follow.
    least_gain: float | None = setting(None, NOT_NEGATIVE)
    # A finetuning-scheduler file, in place of the phases.
    file: str | None = None
    # Multiplies the length of every phase.
    stretch: float = setting(1.0, POSITIVE)
    # The learning-rate curve. one_cycle rises for 30% of the way.
    shape: str = setting("constant", one_of("cosine", "one_cycle", "constant"))
    # Whether one curve spans the run, or each phase has its own.
    shape_over: str = setting("run", one_of("run", "phase"))
    # The steps over which a newly thawed group's rate rises.
    warmup_steps: int = setting(0, NOT_NEGATIVE)
    # The stem's rate as a share of the head's. auto takes the model family's.
    depth_decay: Any = setting(1.0, auto_or(POSITIVE))
    # What a plateau watches: loss, a metric of the task, or select for that of train.select.
    monitor: str = "loss"
    # The least gain in that which counts.
    min_delta: float = setting(0.0, NOT_NEGATIVE)
    # The cap on a phase from thaw.file that only a plateau would end.
    max_epochs: int = setting(10, POSITIVE)
    # Check on each phase's first step that exactly the intended parameters change.
    audit: bool = True

    @property
    def uses_adapters(self) -> bool:
        """Whether it thaws LoRA adapters, so that the model needs them."""
        selectors = [selector for phase in self.phases for selector in phase.thaw]
        return any(selector.partition(":")[0] == "lora" for selector in selectors)

    def check(self) -> None:
        if self.file and self.phases:
            raise UserError("thaw.file needs thaw=file, so that no preset's phases apply.")
        if not self.file and not self.phases:
            raise UserError("The schedule is empty: set thaw.phases or thaw.file.")


_CLASS_WEIGHTS = Limit(
    lambda value: (
        value in ("auto", "balanced", "per_image")
        or (isinstance(value, list) and all(map(POSITIVE.holds, value)))
    ),
    "auto, null, balanced, per_image, or a list of numbers above 0 in class order",
)


@section
class TaskConfig:
    """What the model predicts for an image."""

    # Set by the group: task=single_label, multi_label, regression or multi_output.
    name: str = "single_label"


@section
class TrainConfig:
    """The loss, the step, and how often a run validates and logs."""

    # Splits each rank's batch into this many passes, to save memory.
    accumulate: int = setting(1, POSITIVE)
    # The limit on the norm of all gradients.
    clip_norm: float | None = setting(None, POSITIVE)
    # The metric that picks the best model: loss, or one of the task's. auto is the task's usual
    # one, and balanced_accuracy where single labels are clearly unbalanced.
    select: str = "auto"
    # Fit the shipped head once more, with the validation images added. auto does so under
    # thaw=auto, if the best head was fitted directly. true needs one linear layer or a patch head.
    refit: str = setting("auto", SWITCH)
    # Scores within this many standard errors of the run's best tie, and the lower loss wins.
    tie_margin: float = setting(0.0, NOT_NEGATIVE)
    # The share of each label that is spread over all answers. Regression has none.
    label_smoothing: float = setting(0.0, between(0, 0.99))
    # Each class's weight in the loss. balanced and a list are PyTorch's `weight`, or `pos_weight`
    # for multi_label. per_image is balanced, but leaves label smoothing even among the classes.
    # auto is per_image where single labels are clearly unbalanced, and otherwise null.
    class_weights: Any = setting("auto", _CLASS_WEIGHTS)
    # Mixup's alpha. Turns the activation cache off.
    mixup: float = setting(0.0, NOT_NEGATIVE)
    # Which BatchNorm layers use batch statistics: the trainable ones, those of them that have no
    # pretrained statistics, or frozen ones too. Default: thawed, unless a search chooses new.
    update_batchnorm: str | None = setting(None, one_of("thawed", "new", "all"))
    # Batch statistics over all ranks. Needs GPUs.
    sync_batchnorm: bool = False
    # Stop after this many non-finite batches in a row.
    max_skipped: int = setting(10, POSITIVE)
    # Counted from the start of each phase. May be a fraction.
    validate_every_epochs: float = setting(1.0, POSITIVE)
    # How often the training loss goes to events.jsonl and W&B.
    log_every_steps: int = setting(10, POSITIVE)


@section
class TrackerConfig:
    """What goes to Weights & Biases, and where."""

    # Set by the `tracker` group.
    name: str = setting("wandb", one_of("wandb", "none"))
    # The W&B project.
    project: str = "${oc.env:WANDB_PROJECT,finetune-app}"
    # The W&B team or user. Default: that of the login.
    entity: str | None = None
    # Default under --multirun: the name of the sweep's folder.
    group: str | None = None
    # Default: those in WANDB_TAGS.
    tags: list[str] = field(default_factory=list)
    # Log offline even with a login. WANDB_MODE works too.
    offline: bool = False
    # Seconds to wait for the server, at the start and at the end.
    timeout: float = setting(30.0, POSITIVE)
    # Let W&B collect CPU, GPU and host statistics.
    system_metrics: bool = False
    # Upload model/ as an artifact. It gets 4 more seconds for each megabyte.
    upload_model: bool = False
    # Upload thumbnails of the most confident mistakes.
    upload_images: bool = False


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
    """What `auto` compares on a sample of the images, before training starts."""

    # For model=auto: timm names, Hugging Face hub ids or folders, in the order of trying.
    # Default: seven backbones, from MobileNetV3 to SigLIP.
    models: list[str] = field(default_factory=list)
    # The sizes to try, where data.image_size is not set.
    image_sizes: list[int] = setting(
        [],
        Limit(lambda sizes: all(8 <= n <= 2048 for n in sizes), "a list of sizes from 8 to 2048"),
    )
    # Turn augment.flip off where flipped images look unlike the real ones.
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
    """The decoded images and frozen layers' activations that runs share on a node's disk."""

    # The folder. Anything in it may be deleted between runs.
    dir: str = "${oc.env:XDG_CACHE_HOME,'~/.cache'}/finetune-app"
    # The disk budget, in gigabytes.
    max_gb: float = setting(20.0, NOT_NEGATIVE)
    # Whether to cache the output of the frozen layers below the first trainable one.
    trunk: str = setting("auto", SWITCH)
    # How many augmented views of each image that cache holds.
    views: int = setting(2, POSITIVE)


@section
class CheckpointConfig:
    """How often a run saves, besides at the end of each phase, and how many saves it keeps."""

    # Save after this many steps.
    every_steps: int = setting(1000, POSITIVE)
    # Save after this many minutes.
    every_minutes: float = setting(10.0, POSITIVE)
    # How many checkpoints to keep.
    keep: int = setting(2, POSITIVE)


@section
class Config:
    """Every setting of one run: its request, as typed, or its plan, with each `auto` resolved."""

    # For the new head, the split, the batches, augmentation and dropout.
    seed: int = setting(0, between(0, 2**32 - 1))
    # auto is bf16 where the hardware has it; else fp16 on a GPU and fp32 on a CPU. Up to 32 px it
    # is fp32 on any CPU, where bf16 can give wrong gradients.
    precision: str = setting("auto", one_of("auto", "fp32", "bf16", "fp16"))
    run: RunConfig = field(default_factory=RunConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    wrap: WrapConfig = field(default_factory=WrapConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    thaw: ThawConfig = field(default_factory=ThawConfig)
    # Set by the `optim` group: `optim._target_` is the optimizer, `optim.lr` its base rate, and
    # other keys go to its constructor. AdamW's rate is auto, that of the model's family.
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
    def has_no_labels(self) -> bool:
        """Whether this is a student whose only images are those of `distill.unlabelled`."""
        return bool(self.distill.unlabelled) and self.data.source == "folder" and not self.data.root

    @property
    def needs_search(self) -> bool:
        sizes_are_open = bool(self.search.image_sizes) and not self.data.image_size
        return sizes_are_open or self.model.name == "auto"

    def check(self) -> None:
        if self.model.name == "auto" and (self.model.weights or self.model._target_):
            raise UserError("model=auto picks published weights. Name your model with model=.")
        if self.distill.teacher and self.train.refit == "true":
            raise UserError("train.refit=true would fit the head without distill.teacher.")
        if self.distill.teacher and self.data.folds:
            raise UserError(
                "data.folds cannot go with distill.teacher: the teacher would pass on the labels "
                "of each held-out fold. Drop data.folds, and score the student on a test split."
            )
        if self.train.mixup and self.cache.trunk == "true":
            raise UserError("train.mixup blends pixels, so it cannot go with cache.trunk=true.")


def check_config(config: Config) -> None:
    """Hold it to the limits beside its fields, and to each section's own `check`."""
    _check_value("optim.lr", config.optim.get("lr"), auto_or(NOT_NEGATIVE))
    _check_section(config, "")


def _check_section(section: Any, prefix: str) -> None:
    for member in fields(section):
        key = prefix + member.name
        value = getattr(section, member.name)
        _check_value(key, value, member.metadata.get("limit"))
        if is_dataclass(value):
            _check_section(value, f"{key}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if is_dataclass(item):
                    _check_section(item, f"{key}.{index}.")
    if hasattr(section, "check"):
        section.check()


def _check_value(key: str, value: Any, limit: Limit | None) -> None:
    if limit and value is not None and not limit.holds(value):
        shown = f"the text {value!r}" if isinstance(value, str) else value
        raise UserError(f"{key} must be {limit.wanted}, not {shown}.")

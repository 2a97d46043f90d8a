"""The `task` and `train` keys."""

from typing import Any

from finetune_app.config.fields import (
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    Limit,
    between,
    one_of,
    section,
    setting,
)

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
    # Fit the shipped head on the held-out images too. auto: under thaw=auto, if it was fitted.
    refit: str = setting("auto", SWITCH)
    # Scores within this many standard errors count as a tie, which the lower loss wins.
    tie_margin: float = setting(0.0, NOT_NEGATIVE)
    # The share of each label that is spread over all answers. Regression has none.
    label_smoothing: float = setting(0.0, between(0, 0.99))
    # Each class's weight in the loss. balanced and a list are PyTorch's `weight`, or `pos_weight`
    # for multi_label. per_image is balanced, but leaves label smoothing even among the classes.
    # auto is per_image where single labels are clearly unbalanced, and otherwise null.
    class_weights: Any = setting("auto", _CLASS_WEIGHTS)
    # Mixup's alpha. Turns the trunk cache off.
    mixup: float = setting(0.0, NOT_NEGATIVE)
    # Which BatchNorm layers use batch statistics: the trainable ones, those of them that have no
    # pretrained statistics, or frozen ones too.
    update_batchnorm: str = setting("thawed", one_of("thawed", "new", "all"))
    # Batch statistics over all ranks. Needs GPUs.
    sync_batchnorm: bool = False
    # Stop after this many non-finite batches in a row.
    max_skipped: int = setting(10, POSITIVE)
    # Counted from the start of each phase.
    validate_every_epochs: float = setting(1.0, POSITIVE)
    log_every_steps: int = setting(10, POSITIVE)

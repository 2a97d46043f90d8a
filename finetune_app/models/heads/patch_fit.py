"""The earlier home of the patch head's fit."""

from finetune_app.models.heads.patches import (
    PRIMING_IMAGES,
    Bag,
    bag_of,
    counted,
    fit_patches,
    logits_of,
    prime,
)

__all__ = ["PRIMING_IMAGES", "Bag", "bag_of", "counted", "fit_patches", "logits_of", "prime"]

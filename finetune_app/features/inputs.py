"""What a phase reads: cached activations where its plan says so, and otherwise images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from finetune_app.data.samples import TRAIN, VALIDATION
from finetune_app.features.plan import TrunkPlanner
from finetune_app.features.trunk_cache import TrunkCache
from finetune_app.features.views import ImageViews, Reader
from finetune_app.models.network import Cut
from finetune_app.runtime.hardware import cache_bytes
from finetune_app.thaw.progress import TrunkPlan


@dataclass(frozen=True)
class PhaseInputs:
    """Readers of the model's input at `cut`, or of images if that is None."""

    cut: Cut | None
    training: Callable[[int], Reader]  # by view
    validation: Reader
    views: int | None  # None: a new view in every epoch
    streams: bool = False  # reading decodes files
    plain: Reader | None = None  # of the training images, where they are at hand


def image_inputs(images: ImageViews, views: int | None) -> PhaseInputs:
    training, streams = partial(images.reader, TRAIN), images.dataset.images.streams
    return PhaseInputs(
        None, training, images.reader(VALIDATION), views, streams, images.reader(TRAIN)
    )


def phase_inputs(
    plans: Sequence[TrunkPlan], planner: TrunkPlanner, trunk: TrunkCache
) -> PhaseInputs:
    """For `plans[0]`. The cuts of the later plans are filled on the way, where they lie below.

    Without room on the disk, the same views come as images.
    """
    plan, cut = plans[0], planner.cut(plans[0])
    if not cut:
        return image_inputs(trunk.views, plan.views)
    readers = []
    keep = planner.size(cut, plan.views or 0) <= cache_bytes(trunk.world.device)
    for view in (None, *range(plan.views or 0)):
        wanted = (planner.cut(later) for later in plans if (view or 0) < (later.views or 0))
        split = VALIDATION if view is None else TRAIN
        read = trunk.reader(cut, split, view, via=list(filter(None, wanted)), keep=keep)
        if not read:
            return image_inputs(trunk.views, plan.views)
        readers.append(read)
    validation, *training = readers
    return PhaseInputs(cut, training.__getitem__, validation, plan.views)

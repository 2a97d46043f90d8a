"""Warn when the ranks and accumulation cut a batch into passes that are too small."""

from finetune_app.config import TrainConfig
from finetune_app.runtime.world import World

_FEWEST_FOR_BATCHNORM = 8
_FEWEST_FOR_A_GPU = 16


def small_share_warnings(
    batch_size: int, config: TrainConfig, batchnorm_updates: bool, world: World
) -> list[str]:
    passes = world.size * config.accumulate
    share, warnings = batch_size // passes, []
    normalised = batch_size // config.accumulate if config.sync_batchnorm else share
    on_gpu = world.device.type != "cpu"
    if batchnorm_updates and normalised < _FEWEST_FOR_BATCHNORM:
        can_sync = on_gpu and world.size > 1 and not config.sync_batchnorm
        warnings.append(
            f"BatchNorm takes its statistics from only {normalised} image(s) at a time, which "
            f"makes them noisy. Raise data.batch_size ({batch_size} over all ranks), or set "
            f"{'train.sync_batchnorm=true' if can_sync else 'train.update_batchnorm=new'}."
        )
    if on_gpu and share < _FEWEST_FOR_A_GPU:
        warnings.append(
            f"Each GPU gets only {share} image(s) at a time, so it may stand idle. If memory "
            f"allows, raise data.batch_size ({batch_size} over all ranks) to "
            f"{_FEWEST_FOR_A_GPU * passes} or more."
        )
    return warnings

"""Everything about a run that is settled before the first step."""

from dataclasses import dataclass

from finetune_app.config import Config
from finetune_app.data.dataset import Dataset
from finetune_app.data.sampler import Sampler
from finetune_app.engines.strategy import Strategy
from finetune_app.models.build import Backbone
from finetune_app.models.layout import Layout
from finetune_app.models.probe import Probe
from finetune_app.models.stages import Stage
from finetune_app.runtime.cache import Cache
from finetune_app.runtime.world import World
from finetune_app.thaw.schedule import Schedule
from finetune_app.training.cache_plan import TrunkPlan


@dataclass(frozen=True)
class Job:
    config: Config
    world: World
    strategy: Strategy
    precision: str
    backbone: Backbone
    probe: Probe
    layout: Layout
    dataset: Dataset
    sampler: Sampler
    schedule: Schedule
    trunk_plans: list[TrunkPlan]
    cache: Cache

    @property
    def stages(self) -> list[Stage]:
        return self.layout.stages

    @property
    def validation_precision(self) -> str:
        # fp32 scores the model exactly as it ships, but is several times slower on a GPU.
        return "fp32" if self.world.device.type == "cpu" else self.precision

"""Open a data set as a run would, without a model."""

from finetune_app.core.cache import Cache
from finetune_app.core.config import Config, DataConfig
from finetune_app.core.world import World
from finetune_app.data.dataset import load_dataset
from finetune_app.data.images.choose_preprocessing import choose_preprocessing
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.labels.flags import Flags
from finetune_app.data.labels.one_class import OneClass
from finetune_app.data.labels.outputs import Columns, Numbers
from finetune_app.data.sources import open_source

KINDS = {"one": OneClass, "several": Flags, "numbers": Numbers, "columns": Columns}
SMALL = Preprocessing(16, crop_pct=0.95)


def load(scratch, kind="one", seed=0, given=SMALL, world=None, max_gb=20, quick=False, **options):
    world, config = world or World(), Config(seed=seed, data=DataConfig(**options))
    config = config.with_values({"cache.dir": str(scratch / "cache")})
    source = open_source(config, world, KINDS[kind])
    preprocessing = choose_preprocessing(source, given, config, world)
    cache = Cache(config.cache.dir, max_gb, world)
    return load_dataset(source, preprocessing, config, cache, world, quick=quick)


def load_folder(root, **options):
    return load(root.parent, source="folder", root=str(root), **options)


def names_in(dataset, split):
    return [dataset.name(index) for index in dataset.splits[split]]

"""A run on streamed 4-megapixel JPEGs: its time against its budget, and its feed's rate.

python benchmarks/streaming.py SET/train OUTPUT/ [OVERRIDE ...]

The JPEGs are 600 of the set's photos, enlarged and given a camera's grain.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from measure import measure, product
from PIL import Image

from finetune_app.cli.compose import compose
from finetune_app.core.deadline import Deadline
from finetune_app.core.hardware import cores_per_rank
from finetune_app.core.world import World
from finetune_app.data.images.decode import decode
from finetune_app.data.samples import TRAIN
from finetune_app.engines.strategy import choose_strategy
from finetune_app.run.plan import Launch, open_labelled_source, resolve
from finetune_app.training.step import Feed
from finetune_app.training.trunk_cache import ImageViews, image_inputs

IMAGES, SIZE, MINUTES, BATCHES = 600, (1728, 2304), 2, 3


def enlarge(source: Path, output: Path) -> None:
    random, files = np.random.default_rng(0), sorted(source.glob("*/*"))
    grain = random.integers(0, 16, (*SIZE[::-1], 3), np.uint8)
    for file in (files[index] for index in random.permutation(len(files))[:IMAGES]):
        (output / file.parent.name).mkdir(parents=True, exist_ok=True)
        dimmed = Image.open(file).convert("RGB").point(lambda level: min(level, 240))
        pixels = np.asarray(dimmed.resize(SIZE, Image.Resampling.NEAREST)) + grain
        Image.fromarray(pixels).save(output / file.parent.name / file.name, "JPEG", quality=90)


def rates(words: list[str], folder: str) -> tuple[float, float]:
    """Images a second: of the feed with its augmentation, and of decoding files in memory."""
    config, world = compose(["data=folder", *words, f"cache.dir={folder}"]), World()
    launch = Launch(world, 1, choose_strategy(config, world), Deadline(None, time.time()))
    source = open_labelled_source(config, world)
    job, _ = resolve(config.with_values({"model.pretrained": False}), source, launch)
    config = job.config
    dataset, count = job.dataset, BATCHES * job.sampler.batch_size
    inputs = image_inputs(ImageViews(dataset, config.augment, 0, world.device), None)
    feed = Feed(
        inputs, dataset.targets[dataset.splits[TRAIN]], job.sampler, 0, config.train, 0, world
    )
    contents, marks = list(map(source.load, range(count))), [time.perf_counter()]
    list(map(feed.batch, range(BATCHES)))
    marks.append(time.perf_counter())
    with ThreadPoolExecutor(cores_per_rank(world)) as pool:
        list(pool.map(lambda content: decode(content, dataset.preprocessing), contents))
    fed, decoded = count / np.diff([*marks, time.perf_counter()])
    return fed, decoded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if not options.output.exists():
        enlarge(options.data, options.output)
    words = [f"data.root={options.output.absolute()}", "data.decode=lazy", "data.image_size=128"]
    with tempfile.TemporaryDirectory() as folder:
        fed, decoded = rates(words, folder)
    print(f"The feed gives {fed:.1f} images a second, and decoding alone {decoded:.1f}.")
    words += [f"run.minutes={MINUTES}", "model=mobilenetv3_small", "tracker=none"]
    run = measure(product(*words, *options.overrides))
    print(f"With a budget of {60 * MINUTES} s, the run took {run.seconds:.0f} s.")


if __name__ == "__main__":
    main()

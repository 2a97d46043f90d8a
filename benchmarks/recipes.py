"""Compare settings on a sample of each data set: accuracy, CPU time and peak memory.

    python benchmarks/recipes.py photos/ --common model=dinov2_small data.image_size=56 \\
        --each 'thaw=top run.max_steps=1' thaw=top thaw=lora

The first of those is a fitted head alone. Each data set is a folder with train/ and validation/.
The times leave out the imports.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from finetune_app.cli.compose import compose
from finetune_app.core.errors import explain
from finetune_app.core.world import World
from finetune_app.run.train import run_training


def link_sample(source: Path, target: Path, count: int) -> None:
    """The validation images are halved. One half picks the best model, and the other scores it."""
    train = sorted(source.glob("train/*/*"))
    held_out = sorted(source.glob("validation/*/*"))
    random.Random(0).shuffle(train)
    random.Random(0).shuffle(held_out)
    splits = {"train": train, "validation": held_out[::2], "test": held_out[1::2]}
    for split, files in splits.items():
        for file in files[:count]:
            link = target / split / file.parent.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())


def train_in_child(overrides: list[str], run: Path) -> str:
    """A forked child has a peak memory of its own, and need not import again."""
    if not (child := os.fork()):
        try:
            with open(os.devnull, "w") as quiet, redirect_stdout(quiet):
                run_training(compose([*overrides, f"run.dir={run}"]), World())
        except Exception as error:
            print(explain(error), file=sys.stderr)
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    if status:
        return "failed"
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    validations = [event for event in events if event["event"] == "validation"]
    test = json.loads((run / "summary.json").read_text())["test"]
    return (
        f"validation {validations[0]['accuracy']:.1%} at first and "
        f"{validations[-1]['accuracy']:.1%} at last; test {test['accuracy']:.1%}; "
        f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, {usage.ru_maxrss / 1e3:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--common", nargs="+", default=[], help="overrides for every run")
    parser.add_argument("--each", nargs="+", required=True, help="each run's own, with spaces")
    parser.add_argument("--images", type=int, default=200, help="in each split")
    parser.add_argument("--warm", action="store_true", help="share caches, which spoils the times")
    options = parser.parse_args()
    for module in ("timm", "transformers.modeling_utils"):
        import_module(module)
    for data in options.data:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            link_sample(data, folder / "images", options.images)
            for number, setting in enumerate(options.each):
                overrides = [
                    *("+experiment=folder", f"data.root={folder / 'images'}", "tracker=none"),
                    f"cache.dir={folder / f'cache-{0 if options.warm else number}'}",
                    *("run.threads=1", *options.common, *setting.split()),
                ]
                result = train_in_child(overrides, folder / f"run-{number}")
                print(f"{data.name}, {setting}: {result}", flush=True)


if __name__ == "__main__":
    main()

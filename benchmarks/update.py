"""A model that gets its classes in batches, against one that has them all from the start.

python benchmarks/update.py SET gone [OVERRIDE ...]   # a frozen MobileNetV3, and no old images
python benchmarks/update.py SET kept [--minutes 3]    # auto, with the old images where they were

SET has train/ and test/ with class folders. A quarter of the classes come later: in three batches
where the old images and run folders are deleted each time, and else in one.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

from commands import APP
from measure import fitted_head, usage_of

BATCHES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("old_images", choices=["gone", "kept"])
    parser.add_argument("overrides", nargs="*", help="for the runs that start anew")
    parser.add_argument("--minutes", type=float, default=3)
    options = parser.parse_args()
    train = options.data.absolute() / "train"
    classes = sorted(path.name for path in train.iterdir())
    random.Random(0).shuffle(classes)
    size = round(len(classes) / 4 / BATCHES)
    first = len(classes) - BATCHES * size
    are_gone = options.old_images == "gone"
    step = size if are_gone else BATCHES * size
    batches = [classes[:first]] + [classes[i : i + step] for i in range(first, len(classes), step)]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(title: str, words: list[str], root: Path) -> Path:
            """With an empty cache. Only the model folder is kept."""
            places = [f"data.root={root}", "run.dir=run", "cache.dir=cache", "tracker=none"]
            usage = usage_of([*APP, "train", *words, *places], folder)
            model = Path(shutil.move(folder / "run/model", folder / title))
            for scratch in ("run", "cache"):
                shutil.rmtree(folder / scratch)
            weights = (model / "model.safetensors").stat().st_size / 1e6
            features = (model / "features.npz").stat().st_size / 1e6
            sizes = f"weights {weights:.1f} MB, features {features:.1f} MB"
            print(f"{title}: {usage.seconds:.0f} s, {sizes}", flush=True)
            return model

        budget = [] if are_gone else [f"run.minutes={options.minutes}"]
        anew = [*fitted_head(train, 224), "train.refit=true"] if are_gone else ["+experiment=auto"]
        anew += budget + options.overrides
        words = anew
        for number, names in enumerate(batches):
            photos = folder / f"photos-{number}"
            for label in names:
                shutil.copytree(train / label, photos / label)
            updated = run(f"model-{number}", words, photos)
            words = ["+experiment=update", f"model.weights={updated}", *budget]
            if are_gone:
                shutil.rmtree(photos)
        whole = run("all-at-once", anew, train)

        test = options.data.absolute() / "test"
        for model in (whole, updated):
            output = usage_of([*APP, "evaluate", model, test]).output
            scores = json.loads(output[output.index("{") :])
            print(
                f"{model.name}: recall {scores['balanced_accuracy']:.1%}, calibration error "
                f"{scores['calibration_error']:.1%}, {(scores['unfamiliar'] or {}).get('samples')} "
                f"of {scores['samples']} unfamiliar"
            )
        output = usage_of([*APP, "compare", whole, updated, test]).output
        result = json.loads(output[output.index("{") :])
        print({key: result[key] for key in ("metric", "old", "new", "interval", "verdict")})


if __name__ == "__main__":
    main()

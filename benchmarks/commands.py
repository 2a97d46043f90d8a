"""Every command and Python function, on some images and on ten times as many, beside plain.py.

python benchmarks/commands.py DATA [--images 56] [--size 224] [--only predict "predict()"]

DATA has class folders. Each image is a mosaic of four of a class's photos, so there are as many
different ones as needed. The model is MobileNetV3-large under a fitted head. A command is timed
with its process, and a function from its call. Linux only.
"""

import argparse
import importlib
import random
import sys
import tempfile
import time
from pathlib import Path

from measure import BENCHMARKS, Usage, fitted_head, machine, usage_of
from PIL import Image

APP = [sys.executable, str(Path(sys.executable).with_name("finetune-app"))]
COMMANDS = ("train", "resume", "plan", "report", "predict", "evaluate", "embed", "suggest")
JOBS = (*COMMANDS, "compare", "explain", "export", "train()", "predict()", "evaluate()", "embed()")
WITHOUT_PEER = ("resume", "plan", "report")
TILE = 128
EXPLAINED_SHARE = 0.1  # of the images, as nobody looks at more heat maps


def make_mosaics(data: Path, folder: Path, count: int) -> Path:
    classes = [sorted(path.iterdir()) for path in sorted(data.iterdir()) if path.is_dir()]
    draw = random.Random(str(folder.name))
    for number in range(count):
        label = number % len(classes)
        mosaic = Image.new("RGB", (2 * TILE, 2 * TILE))
        for place, file in enumerate(draw.choices(classes[label], k=4)):
            with Image.open(file) as photo:
                photo.draft("RGB", (TILE, TILE))
                mosaic.paste(photo.resize((TILE, TILE)), (place % 2 * TILE, place // 2 * TILE))
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        mosaic.save(folder / str(label) / f"{number}.jpg")
    return folder


def time_job(job: str, model: Path, images: Path, size: int) -> tuple[Usage, Usage | None]:
    """Ours and the plain way, each in a new process and an empty folder."""
    if job.endswith("()"):
        call = [sys.executable, __file__, "--call"]
        arguments = [job.removesuffix("()"), str(model), str(images), str(size)]
        ours, plain = (usage_of([*call, side, *arguments]) for side in ("finetune_app", "plain"))
        return _from_the_call(ours), _from_the_call(plain)

    head = fitted_head(images, size)
    with tempfile.TemporaryDirectory() as folder:
        if job == "resume":  # for one step of the head after its fit
            two_phases = "thaw.phases=[{thaw:[head],solve:true,steps:1},{thaw:[head],steps:1}]"
            usage_of([*APP, "train", *head, two_phases, "run.max_steps=1"], folder)
        if job == "report":
            usage_of([*APP, "train", *head], folder)
        words = {
            "train": head,
            "plan": head,
            "resume": ["run", "run.max_steps=null"],
            "report": ["run"],
            "export": [model],
            "compare": [model, model, images],
        }
        ours = usage_of([*APP, job, *words.get(job, [model, images])], folder)
    if job in WITHOUT_PEER:
        return ours, None
    return ours, usage_of([sys.executable, BENCHMARKS.absolute() / "plain.py", job, model, images])


def _from_the_call(usage: Usage) -> Usage:
    return usage._replace(seconds=float(usage.output.split()[-1]))


def call(side: str, name: str, model: str, images: str, size: str) -> None:
    library = importlib.import_module(side)
    function = getattr(library, name)
    loaded = library.load_model(model)
    started = time.perf_counter()
    if (side, name) == ("finetune_app", "train"):
        function(images, overrides=fitted_head(Path(images), int(size)))
    else:
        function(loaded, images)
    print(time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=56, help="in the small input")
    parser.add_argument("--size", type=int, default=224, help="of the model's input")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    options = parser.parse_args()
    counts = (options.images, 10 * options.images)

    print(f"Seconds on {machine()}, ours and the plain way\n")
    print(f"| | {counts[0]:,} images | {counts[1]:,} images | Our growth | Our peak MB |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        learned = make_mosaics(options.data, folder / "learned", 200)
        usage_of([*APP, "train", *fitted_head(learned, options.size)], folder)
        for job in options.only:
            cells = []
            usages = []
            for count in counts:
                count = round(count * EXPLAINED_SHARE) if job == "explain" else count
                images = folder / f"images-{count}"
                if not images.exists():
                    make_mosaics(options.data, images, count)
                ours, plain = time_job(job, folder / "run/model", images, options.size)
                usages.append(ours)
                cells.append(f"{ours.seconds:.1f}" + (f", {plain.seconds:.1f}" if plain else ""))
            small, large = usages
            cells.append(f"{large.seconds / small.seconds:.1f}")
            cells.append(f"{small.peak_bytes / 1e6:.0f}, {large.peak_bytes / 1e6:.0f}")
            print(f"| `{job}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        call(*sys.argv[2:])
    else:
        main()

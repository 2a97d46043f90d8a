"""A MobileNetV3-small with 200 labels: alone, and taught by a frozen ConvNeXt-T.

    python benchmarks/distill.py SET/ OUTPUT/ [teacher] [alone] [student] [compare]

The set has train/ and test/ with class folders. The rest of train/ is the unlabelled images. Each
run starts with an empty cache, so the student's minutes include the teacher's answers.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

LABELS = 200
FITTED = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"


def lay_out(data: Path, output: Path) -> None:
    files = sorted(data.absolute().glob("train/*/*"))
    for place, index in enumerate(np.random.default_rng(0).permutation(len(files))):
        folder = Path("labelled/train", files[index].parent.name) if place < LABELS else "more"
        (output / folder).mkdir(parents=True, exist_ok=True)
        (output / folder / files[index].name).symlink_to(files[index])


def command(*words: object) -> str:
    entry = "import sys; from finetune_app.cli.commands import main; sys.exit(main())"
    return subprocess.check_output([sys.executable, "-c", entry, *map(str, words)], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("steps", nargs="*", default=["teacher", "alone", "student", "compare"])
    options = parser.parse_args()
    data, output = options.data, options.output
    if not (output / "more").exists():
        lay_out(data, output)
    runs = {
        "teacher": ["+experiment=folder", "model=convnext_tiny", "data.image_size=160", FITTED],
        "alone": ["+experiment=folder", "model=mobilenetv3_small", "data.image_size=160"],
        "student": [
            *("+experiment=distill", f"distill.teacher={output / 'teacher'}"),
            *(f"distill.unlabelled={output / 'more'}", "run.minutes=5"),
        ],
    }
    for name in filter(options.steps.__contains__, runs):
        places = f"run.dir={output / name}", f"cache.dir={output / name}-cache"
        print(
            command("train", *runs[name], f"data.root={output}/labelled", *places, "tracker=none")
        )
    for name in runs if "compare" in options.steps else ():
        scores = json.loads(command("evaluate", output / name, data / "test"))
        print(f"{name}: {scores['accuracy']:.1%} on the test images")
        print(command("export", output / name, "--output", output / f"{name}.onnx"))


if __name__ == "__main__":
    main()

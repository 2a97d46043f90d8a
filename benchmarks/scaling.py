"""Time and memory for a data set, and for ten links to each of its images. Linux only."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from measure import machine, measure, product

# No minimum of steps, which would flatter the larger set.
PHASES = "thaw.phases=[{thaw:[head],epochs:2,views:1},{thaw:[top:25%],epochs:1}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and validation/")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    figures = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as root:
            for folder in options.data.absolute().glob("*/*/"):
                links = Path(root, folder.parent.name, folder.name)
                links.mkdir(parents=True)
                for copy in range(copies):
                    (links / str(copy)).symlink_to(folder)
            command = product(f"data.root={root}", f"data.image_size={options.image_size}", PHASES)
            runs = [measure([*command, f"seed={seed}"]) for seed in range(options.seeds)]
        figures.append((median(r.seconds for r in runs), median(r.peak_bytes for r in runs) / 1e6))
        print("{} x the images: {:.1f} s, {:.0f} MB".format(copies, *figures[-1]), flush=True)
    (seconds, memory), (more_seconds, more_memory) = figures
    print(f"{more_seconds / seconds:.2f} x the time, {more_memory / memory:.2f} x the memory")
    print(machine())


if __name__ == "__main__":
    main()

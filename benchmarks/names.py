"""Class names alone, a few labels alone, and both: balanced test accuracy over five draws.

python benchmarks/names.py SET [--pool 10] [--test 15] [--features FILE.npz]

SET has train/ and test/ with class folders, whose names are the classes' names. Each head is fitted
as an update fits it, on SigLIP's embeddings of a sample. --features keeps those for another time.
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score

from finetune_app import embed, load_model, zero_shot
from finetune_app.tasks.registry import new_task

DRAWS = 5


def embedded(model: torch.nn.Module, folder: Path, per_class: int) -> dict[str, np.ndarray]:
    files = []
    targets = []
    for index, class_folder in enumerate(sorted(folder.iterdir())):
        members = sorted(class_folder.iterdir())
        random.Random(0).shuffle(members)
        files += members[:per_class]
        targets += [index] * len(members[:per_class])
    return {folder.name: embed(model, files), f"{folder.name}_y": np.array(targets)}


def scores(
    arrays: dict[str, np.ndarray], names: torch.Tensor, count: int, seed: int
) -> list[float]:
    """With `count` labels a class: of names, of labels, and of both."""
    task = new_task("single_label", [str(index) for index in range(len(names))])
    shuffled = np.random.default_rng(seed).permutation(len(arrays["train_y"]))
    by_class = [shuffled[arrays["train_y"][shuffled] == index] for index in range(len(names))]
    rows = np.concatenate([members[:count] for members in by_class])
    labelled = torch.from_numpy(arrays["train"][rows]), arrays["train_y"][rows]
    heads = [
        (names, torch.zeros(len(names))),
        task.fit_head(*labelled)[:2],
        task.fit_head(*labelled, names=names)[:2],
    ]
    test = torch.from_numpy(arrays["test"])
    answers = [(test @ weight.T + bias).argmax(1) for weight, bias in heads]
    return [balanced_accuracy_score(arrays["test_y"], answer) for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--pool", type=int, default=10, help="images a class to draw labels from")
    parser.add_argument("--test", type=int, default=15, help="test images a class")
    parser.add_argument("--features", type=Path)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        classes = sorted(path.name for path in (options.data / "train").iterdir())
        model = load_model(zero_shot(classes, folder))
    if options.features and options.features.exists():
        arrays = dict(np.load(options.features))
    else:
        arrays = embedded(model, options.data / "train", options.pool)
        arrays |= embedded(model, options.data / "test", options.test)
        if options.features:
            np.savez(options.features, **arrays)

    names = model.head.weight.detach()
    print("| Labels a class | Names | Labels | Both |\n|---|---|---|---|")
    for count in (1, 2, 4):
        means = np.mean([scores(arrays, names, count, seed) for seed in range(DRAWS)], 0)
        print(f"| {count} | {' | '.join(f'{mean:.1%}' for mean in means)} |")


if __name__ == "__main__":
    main()

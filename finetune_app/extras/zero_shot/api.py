"""`finetune-app zero-shot`: write a model folder whose head comes from the names of its classes."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from finetune_app.core.errors import UserError, as_user_error, listing, suggestion
from finetune_app.core.run_folder import RunFolder
from finetune_app.data.images.decode import decode
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.data.samples import MAX_CLASSES, check_limit
from finetune_app.data.text import is_unknown_name, spelling
from finetune_app.extras.zero_shot.towers import Towers
from finetune_app.inference.card import write_zero_shot_card
from finetune_app.models.for_updates import History
from finetune_app.models.model_folder import write_model
from finetune_app.tasks.registry import new_task

_DEFAULT_MODEL = "google/siglip-base-patch16-224"
# A class is the mean of these texts, which is steadier than any one of them.
_TEMPLATES = ("{}", "a photo of {}.", "this is a photo of a {}.")


def zero_shot(
    names: Iterable[str] | Mapping[str, str],
    folder: str | os.PathLike[str] = "runs/zero-shot",
    model: str | None = None,
) -> Path:
    """Write FOLDER/model, which tells these classes apart by their names, and return its path.

    `names` may map each name to a description, which is read in its place. `model` is a SigLIP or
    CLIP model, by its Hugging Face id or its folder, and SigLIP-B by default.
    """
    texts = _texts_by_class(names)
    output = RunFolder(Path(folder).expanduser())
    if output.identity.exists() or output.model.exists():
        raise UserError(f"{output.path} holds a run or a model already. Name another folder.")

    model = model or _DEFAULT_MODEL
    towers = Towers.load(model)
    by_template = [
        towers.text_embeddings([template.format(text) for text in texts.values()])
        for template in _TEMPLATES
    ]
    embeddings = functional.normalize(torch.stack(by_template).sum(0))
    preprocessing = towers.preprocessing
    head = towers.as_head(embeddings, _sample_photos(preprocessing))
    weights = towers.image_weights() | {"head.weight": head, "head.bias": torch.zeros(len(head))}

    classes = list(texts)
    task = new_task("single_label", classes).to_record()
    seen = History(names=head.numpy()).to_arrays()
    write_model(output.model, weights, towers.architecture, preprocessing, classes, task, seen)
    write_zero_shot_card(output.model, model, texts)
    return output.model


def with_descriptions(names: list[str], path: Path) -> dict[str, str]:
    """From a file with a line of `name: description` for some of the names, or in their place."""
    with as_user_error(f"Cannot read {path} as UTF-8 text", OSError, UnicodeError):
        lines = path.read_text("utf-8-sig").splitlines()
    _refuse_repeats(names)
    described = []
    for line in filter(str.strip, lines):
        name, _, description = map(str.strip, line.partition(":"))
        if names and name not in names:
            raise UserError(
                f"{path} describes '{name}', which is no class. {suggestion(name, names)}"
            )
        described.append((name, description))
    _refuse_repeats([name for name, _ in described])
    return dict.fromkeys(names, "") | dict(described)


def _texts_by_class(names: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    classes = [names] if isinstance(names, str) else list(names)
    check_limit(len(classes), MAX_CLASSES, "names")
    for name in classes:
        if not isinstance(name, str) or name != name.strip() or is_unknown_name(name):
            raise UserError(f"{name!r} cannot name a class, as no label file would give it back.")
    _refuse_repeats(classes)
    if len(classes) < 2:
        raise UserError("Name two classes or more, each as a word or in quotes of its own.")
    descriptions = names if isinstance(names, Mapping) else {}
    # SigLIP's tokenizer would drop a hyphen, and so join its two words.
    return {name: descriptions.get(name) or re.sub("[-_]", " ", name) for name in classes}


def _refuse_repeats(names: list[str]) -> None:
    counts = Counter(spelling(name).casefold() for name in names)
    if repeated := [name for name in names if counts[spelling(name).casefold()] > 1]:
        raise UserError(f"A class is named more than once:{listing(repeated)}")


def _sample_photos(preprocessing: Preprocessing) -> torch.Tensor:
    """scikit-learn's two, as the model's input."""
    from sklearn.datasets import load_sample_images

    photos = map(Image.fromarray, load_sample_images().images)
    decoded = np.stack([decode(photo, preprocessing) for photo in photos])
    return preprocessing.centre_view(torch.from_numpy(decoded))

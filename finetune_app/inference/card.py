"""A model folder's README.md: a model card in the Hugging Face hub's format."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from finetune_app.core.config import Config, DataConfig, ModelConfig
from finetune_app.core.files import read_record, write_text
from finetune_app.core.terminal import printable
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.heads.kinds import stored_head
from finetune_app.models.origin import CONFIG
from finetune_app.tasks.registry import task_class
from finetune_app.tracking.wording import metric_text, metric_title, split_title

_CLASSES_LISTED = 100
_LIBRARIES = {"timm": "timm", "huggingface": "transformers"}  # by the hub's names
_ORDINARY_IMAGES = (
    " These lines take upright sRGB images of 8 bits. `predict` also applies the orientation, "
    "colour profile, transparency and `value_range` of a file."
)
_OURS = """from finetune_app import load_model, predict

print(predict(load_model("MODEL_FOLDER"), ["{}"]))"""
_PLAIN = {
    "timm": """import timm

model = timm.create_model("local-dir:MODEL_FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))""",
    "huggingface": """from transformers import AutoImageProcessor, AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("MODEL_FOLDER")
processor = AutoImageProcessor.from_pretrained("MODEL_FOLDER")""",
}


def write_card(folder: Path, config: Config, summary: Mapping[str, Any]) -> None:
    """The card may be published, so it names no path of the machine that trained."""
    stored, data = read_record(folder / CONFIG), _data_name(config.data)
    library, name = stored["library"], Path(summary["model"]).name
    head = stored_head(stored.get("head"))  # without one, the library alone can load the model
    splits = {split_title(s, summary): summary[s] for s in ("validation", "test") if summary[s]}
    results = [_hub_result(data, split, splits[split]) for split in splits]
    metadata = {
        "library_name": _LIBRARIES.get("" if head else library, "finetune-app"),
        "pipeline_tag": "image-classification",
        "tags": ["finetune-app", summary["task"]],
        **({"base_model": base} if (base := _base_model(config.model, library)) else {}),
        **({"license": stored["license"]} if stored.get("license") else {}),
        "model-index": [{"name": f"{name}-{data}", "results": results}],
    }
    classes, more = summary["classes"][:_CLASSES_LISTED], len(summary["classes"]) > _CLASSES_LISTED
    sizes = {"training": summary["train_samples"]} | {s: splits[s]["samples"] for s in splits}
    preprocessing = Preprocessing.from_record(stored["preprocessing"])
    height, width = preprocessing.input_size
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_text(name)}, fine-tuned on {_text(data)}",
        "## Data",
        f"Images: {', '.join(f'{count:,} for {split}' for split, count in sizes.items())}. "
        f"Input: {height} x {width} pixels, with `data.fit={config.data.fit}`.",
        f"Outputs: {', '.join(map(_text, classes))}{', and more in `config.json`' * more}.",
        "## Schedule",
        _table(["Phase", "Trained", "Parameters", "Steps"], map(_phase_row, summary["phases"])),
        f"Batches of {config.data.batch_size}, seed {config.seed}. This model learned from all "
        f"{config.data.folds} folds. Each fold was scored by another model, which had not seen it."
        if config.data.folds
        else f"Batches of {config.data.batch_size}, seed {config.seed}. These are the weights of "
        f"step {summary['validation']['step']}, which had the best validation "
        f"{_text(metric_title(summary['select']))}. That choice flatters the validation scores "
        "a little.",
        "## Results",
        _table(
            ["Split", "Metric", "Score", "95% interval", "Always guessing"],
            (
                _score_row(split, splits[split], m)
                for split in splits
                for m in splits[split]["interval"]
            ),
        ),
        *(
            f"Never right on the {split} images: {', '.join(map(_text, missed[:_CLASSES_LISTED]))}."
            for split, scores in splits.items()
            if (missed := scores["never_right"])
        ),
        *(
            f"The {split} scores are too high: this model learned from another, which was trained "
            f"on {count:,} of those images."
            for split, scores in splits.items()
            if (count := scores["learned_before"])
        ),
        *(
            f"{count:,} of the {split} images look like training images, so new objects may score "
            "lower."
            for split, scores in splits.items()
            if (count := scores["look_alikes"])
        ),
        "## Use",
        f"```python\n{_OURS.format('image.tif' if preprocessing.bands else 'photo.jpg')}\n```",
    ]
    if head and head.about:
        sections.append(head.about)
    if preprocessing.bands:
        sections.append(_about_bands(preprocessing))
    elif not isinstance(levels := preprocessing.value_range, str):
        sections.append(
            f"Images of over 8 bits are scaled from {levels[0]:g} to {levels[1]:g} (`value_range` "
            "in `config.json`). Other libraries clip them, and would give other answers."
        )
    elif not head and library in _PLAIN:
        sections += [f"With {_LIBRARIES[library]} alone:", f"```python\n{_PLAIN[library]}\n```"]
        sections.append(task_class(summary["task"]).about_outputs + _ORDINARY_IMAGES)
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")


def _about_bands(preprocessing: Preprocessing) -> str:
    files = f" of files that have {count}" if (count := preprocessing.band_count) else ""
    rows = (
        [str(band), *(("0", "by bit depth") if isinstance(ends, str) else map("{:g}".format, ends))]
        for band, ends in zip(preprocessing.bands, preprocessing.band_ranges, strict=True)
    )
    return (
        f"The model takes these bands{files}, in this order. Values of over 8 bits are scaled "
        "from black to white (`value_range` in `config.json`). The image transforms of other "
        f"libraries do neither.\n\n{_table(['Band', 'Black', 'White'], rows)}"
    )


def _base_model(model: ModelConfig, library: str) -> str | None:
    """The hub's id for the starting weights, if they came from there."""
    name = (model.name or "").removeprefix("hf-hub:")
    if library not in _LIBRARIES or model.weights or not model.pretrained or Path(name).exists():
        return None
    name = f"timm/{name}" if library == "timm" and "." in name and "/" not in name else name
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) else None


def _data_name(data: DataConfig) -> str:
    place = data.labels or data.name or data.root
    return printable(Path(place).expanduser().resolve().name) if place else data.source


def _hub_result(data: str, split: str, scores: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "task": {"type": "image-classification"},
        "dataset": {"name": data, "type": "imagefolder", "split": split},
        "metrics": [{"type": name, "value": round(scores[name], 6)} for name in scores["interval"]],
    }


def _phase_row(phase: Mapping[str, Any]) -> list[str]:
    counts = (f"{phase[key]:,}" for key in ("trainable_parameters", "steps"))
    return [_text(phase["name"]), _text(", ".join(phase["stages"])), *counts]


def _score_row(split: str, scores: Mapping[str, Any], metric: str) -> list[str]:
    numbers = scores[metric], *scores["interval"][metric], scores["baseline"][metric]
    value, low, high, guess = (metric_text(metric, number) for number in numbers)
    return [split, _text(metric_title(metric)), value, f"{low} to {high}", guess]


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def _text(name: str) -> str:
    """Users' text, with nothing that Markdown would take for markup or a link."""
    return re.sub(r"[\\`*_\[\]<>|~&#$!:@]", r"\\\g<0>", printable(name).replace("\n", " "))

"""A model folder's README.md: a model card in the Hugging Face hub's format.

The card may be published, so it names no path of the machine that trained.
"""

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
from finetune_app.tasks.registry import task_type
from finetune_app.tracking.wording import (
    UPDATE_HEADER,
    metric_text,
    metric_title,
    split_title,
    update_rows,
    update_sentences,
)

Record = Mapping[str, Any]

_MAX_CLASSES_LISTED = 100
_HUB_LIBRARY_NAMES = {"timm": "timm", "huggingface": "transformers"}
_USAGE = """from finetune_app import load_model, predict

print(predict(load_model("MODEL_FOLDER"), ["{image}"]))"""
_LIBRARY_USAGE = {
    "timm": """import timm

model = timm.create_model("local-dir:MODEL_FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))""",
    "huggingface": """from transformers import AutoImageProcessor, AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("MODEL_FOLDER")
processor = AutoImageProcessor.from_pretrained("MODEL_FOLDER")""",
}
_LIBRARY_USAGE_LIMITS = (
    " These lines take upright sRGB images of 8 bits. `predict` also applies the orientation, "
    "colour profile, transparency and `value_range` of a file."
)


def write_card(folder: Path, config: Config, summary: Record) -> None:
    stored = read_record(folder / CONFIG)
    preprocessing = Preprocessing.from_record(stored["preprocessing"])
    model_name = Path(summary["model"]).name
    paragraphs = [
        _front_matter(config, summary, stored),
        f"# {_escaped(model_name)}, fine-tuned on {_escaped(_data_name(config.data))}",
        *_update_section(summary),
        *_data_section(config, summary, preprocessing),
        *_schedule_section(config, summary),
        *_results_section(summary),
        *_use_section(summary["task"], stored, preprocessing),
    ]
    write_text(folder / "README.md", "\n\n".join(paragraphs) + "\n")


def write_zero_shot_card(folder: Path, model: str, texts: Mapping[str, str]) -> None:
    """`texts` are what was read for each class."""
    stored = read_record(folder / CONFIG)
    base_model = _base_model(ModelConfig(name=model), "huggingface")
    metadata = _metadata(stored, "single_label", base_model)
    rows = [[_escaped(name), _escaped(text)] for name, text in texts.items()]
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_escaped(Path(model).name)}, with a head from class names",
        "This model has no scores: it has seen no labelled image. Its confidence is not "
        "calibrated. Measure it with `finetune-app evaluate` before you rely on it.",
        _table(["Class", "Read as"], rows[:_MAX_CLASSES_LISTED]),
        *_use_section("single_label", stored, Preprocessing.from_record(stored["preprocessing"])),
    ]
    write_text(folder / "README.md", "\n\n".join(paragraphs) + "\n")


def _front_matter(config: Config, summary: Record, stored: Record) -> str:
    """The YAML that the hub reads."""
    metadata = _metadata(stored, summary["task"], _base_model(config.model, stored["library"]))
    data_name = _data_name(config.data)
    results = []
    for split, scores in _scores_by_split(summary).items():
        metrics = [{"type": name, "value": round(scores[name], 6)} for name in scores["interval"]]
        results.append(
            {
                "task": {"type": "image-classification"},
                "dataset": {"name": data_name, "type": "imagefolder", "split": split},
                "metrics": metrics,
            }
        )
    model_name = Path(summary["model"]).name
    metadata["model-index"] = [{"name": f"{model_name}-{data_name}", "results": results}]
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---"


def _metadata(stored: Record, task: str, base_model: str | None) -> dict[str, Any]:
    library_name = _HUB_LIBRARY_NAMES.get(stored["library"])
    if not library_name or stored_head(stored.get("head")):  # no other library loads our heads
        library_name = "finetune-app"
    metadata: dict[str, Any] = {
        "library_name": library_name,
        "pipeline_tag": "image-classification",
        "tags": ["finetune-app", task],
    }
    if base_model:
        metadata["base_model"] = base_model
    if stored.get("license"):
        metadata["license"] = stored["license"]
    return metadata


def _update_section(summary: Record) -> list[str]:
    if "update" not in summary:
        return []
    sentences = " ".join(map(_escaped, update_sentences(summary)))
    paragraphs = ["## Update", sentences]
    if rows := update_rows(summary):
        paragraphs.append(_table(UPDATE_HEADER, rows))
    return paragraphs


def _data_section(config: Config, summary: Record, preprocessing: Preprocessing) -> list[str]:
    counts = [f"{summary['train_samples']:,} for training"]
    for split, scores in _scores_by_split(summary).items():
        counts.append(f"{scores['samples']:,} for {split}")
    outputs = _class_list(summary["classes"])
    if len(summary["classes"]) > _MAX_CLASSES_LISTED:
        outputs += ", and more in `config.json`"
    height, width = preprocessing.input_size
    return [
        "## Data",
        f"Images: {', '.join(counts)}. "
        f"Input: {height} x {width} pixels, with `data.fit={config.data.fit}`.",
        f"Outputs: {outputs}.",
    ]


def _schedule_section(config: Config, summary: Record) -> list[str]:
    rows = [
        [
            _escaped(phase["name"]),
            _escaped(", ".join(phase["stages"])),
            f"{phase['trainable_parameters']:,}",
            f"{phase['steps']:,}",
        ]
        for phase in summary["phases"]
    ]
    if config.data.folds:
        selection = (
            f"This model learned from all {config.data.folds} folds. Each fold was scored by "
            "another model, which had not seen it."
        )
    elif not summary["validation"]:
        selection = "No image was held out."
    else:
        selection = (
            f"These are the weights of step {summary['validation']['step']}, chosen by validation "
            f"{_escaped(metric_title(summary['select']))}. That choice makes the validation "
            "scores a little optimistic."
        )
    return [
        "## Schedule",
        _table(["Phase", "Trained", "Parameters", "Steps"], rows),
        f"Batches of {config.data.batch_size}, seed {config.seed}. {selection}",
    ]


def _results_section(summary: Record) -> list[str]:
    splits = _scores_by_split(summary)
    if not splits:
        return ["## Results", "This model has no scores. Measure it with `finetune-app evaluate`."]
    rows = []
    for split, scores in splits.items():
        for metric, (low, high) in scores["interval"].items():
            rows.append(
                [
                    split,
                    _escaped(metric_title(metric)),
                    metric_text(metric, scores[metric]),
                    f"{metric_text(metric, low)} to {metric_text(metric, high)}",
                    metric_text(metric, scores["baseline"][metric]),
                ]
            )
    header = ["Split", "Metric", "Score", "95% interval", "Always guessing"]
    paragraphs = ["## Results", _table(header, rows)]

    for split, scores in splits.items():
        if scores["never_right"]:
            classes = _class_list(scores["never_right"])
            paragraphs.append(f"Never right on the {split} images: {classes}.")
    for split, scores in splits.items():
        if scores["learned_before"]:
            paragraphs.append(
                f"The {split} scores are too high: this model learned from another, which was "
                f"trained on {scores['learned_before']:,} of those images."
            )
    for split, scores in splits.items():
        if scores["look_alikes"]:
            paragraphs.append(
                f"{scores['look_alikes']:,} of the {split} images look like training images, so "
                "new objects may score lower."
            )
    return paragraphs


def _use_section(task: str, stored: Record, preprocessing: Preprocessing) -> list[str]:
    """How to run the model with this package, and with its library alone where that is right."""
    library = stored["library"]
    head = stored_head(stored.get("head"))
    image = "image.tif" if preprocessing.bands else "photo.jpg"
    paragraphs = ["## Use", f"```python\n{_USAGE.format(image=image)}\n```"]
    if head and head.about:
        paragraphs.append(head.about)

    value_range = preprocessing.value_range
    if preprocessing.bands:
        paragraphs += _about_bands(preprocessing)
    elif not isinstance(value_range, str):
        paragraphs.append(
            f"Images of over 8 bits are scaled from {value_range[0]:g} to {value_range[1]:g} "
            "(`value_range` in `config.json`). Other libraries clip them, and would give other "
            "answers."
        )
    elif not head and library in _LIBRARY_USAGE:
        paragraphs += [
            f"With {_HUB_LIBRARY_NAMES[library]} alone:",
            f"```python\n{_LIBRARY_USAGE[library]}\n```",
            task_type(task).about_outputs + _LIBRARY_USAGE_LIMITS,
        ]
    return paragraphs


def _about_bands(preprocessing: Preprocessing) -> list[str]:
    rows = []
    for band, value_range in zip(preprocessing.bands, preprocessing.band_ranges, strict=True):
        if isinstance(value_range, str):
            rows.append([str(band), "0", "by bit depth"])
        else:
            black, white = value_range
            rows.append([str(band), f"{black:g}", f"{white:g}"])
    bands = "these bands"
    if preprocessing.band_count:
        bands += f" of files that have {preprocessing.band_count}"
    return [
        f"The model takes {bands}, in this order. Values of over 8 bits are scaled from black to "
        "white (`value_range` in `config.json`). The image transforms of other libraries do "
        "neither.",
        _table(["Band", "Black", "White"], rows),
    ]


def _scores_by_split(summary: Record) -> dict[str, Record]:
    """The held-out splits that the run has, under their titles."""
    splits = [split for split in ("validation", "test") if summary[split]]
    return {split_title(split, summary): summary[split] for split in splits}


def _base_model(model: ModelConfig, library: str) -> str | None:
    """The hub's id for the starting weights, if they came from there."""
    name = (model.name or "").removeprefix("hf-hub:")
    if library not in _HUB_LIBRARY_NAMES:
        return None
    if model.weights or not model.pretrained or Path(name).exists():
        return None
    if library == "timm" and "." in name and "/" not in name:
        name = f"timm/{name}"
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) else None


def _data_name(data: DataConfig) -> str:
    path = data.labels or data.name or data.root
    if not path:
        return data.source
    return printable(Path(path).expanduser().resolve().name)


def _class_list(classes: Sequence[str]) -> str:
    return ", ".join(_escaped(name) for name in classes[:_MAX_CLASSES_LISTED])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _escaped(text: str) -> str:
    """Users' text, with nothing that Markdown would take for markup or a link."""
    return re.sub(r"[\\`*_\[\]<>|~&#$!:@]", r"\\\g<0>", printable(text).replace("\n", " "))

"""The commands that need only a model folder: predict, evaluate, embed, suggest and export."""

import argparse
import io
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import replacing, to_json
from finetune_app.runtime.outputs import require_writable

if TYPE_CHECKING:
    from finetune_app.config import Config
    from finetune_app.inference.predictor import Predictor

_MOST_SUGGESTED = 10_000
# A file name that is not UTF-8 comes out as the bytes that it has on disk.
_TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}


def _predictor(options: argparse.Namespace) -> "Predictor":
    from finetune_app.inference.predictor import Predictor

    return Predictor.open(options.model, options.trust_code, options.batch_size, options.precision)


def predict_command(options: argparse.Namespace) -> int:
    from finetune_app.inference.predict import write_predictions
    from finetune_app.tasks.task import Question

    thresholds, output = dict(options.threshold), options.output
    question = Question(
        options.top_k, options.probabilities, thresholds.pop(None, None), thresholds
    )
    by_suffix = output and output.suffix.lower() in (".jsonl", ".json", ".ndjson")
    as_json = options.format == "jsonl" if options.format else bool(by_suffix)
    if output:
        require_writable(output, "list of predictions")
    asked = _predictor(options), options.images, question
    detail = options.spots, options.full_resolution
    if output:
        with replacing(output) as scratch, scratch.open("w", **_TEXT) as file:
            return exit_status(write_predictions(*asked, file, as_json, *detail))
    return exit_status(write_predictions(*asked, utf8_stdout(), as_json, *detail))


def utf8_stdout() -> TextIO:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(**_TEXT)
    return sys.stdout


def embed_command(options: argparse.Namespace) -> int:
    from finetune_app.inference.predict import write_embeddings

    require_writable(options.output, "file of embeddings")
    unreadable = write_embeddings(_predictor(options), options.images, options.output)
    terminal.say(f"Wrote {options.output}")
    return exit_status(unreadable)


def suggest_command(options: argparse.Namespace) -> int:
    if options.count > _MOST_SUGGESTED:
        raise UserError(f"--count is {options.count:,}, and the limit is {_MOST_SUGGESTED:,}.")
    from finetune_app.suggest.sheet import require_replaceable

    require_replaceable(options.output)
    from finetune_app.models.origin import model_path
    from finetune_app.suggest.command import suggest, untrained

    if config := _backbone_named(options.model):
        predictor = untrained(config, options.images, options.batch_size, options.precision)
        model = None
    else:
        predictor, model = _predictor(options), model_path(options.model).resolve()
    asked = options.images, options.labelled, options.count, options.output
    return exit_status(suggest(predictor, model, *asked))


def _backbone_named(model: Path) -> "Config | None":
    """For an option of `model=`, or a name as in `search.models`. None for a path of ours."""
    from finetune_app.cli.composing import CONF, compose

    stated = model / "config.json"
    is_foreign = stated.is_file() and b'"format_version"' not in stated.read_bytes()
    # A mistyped path must not be looked up on a hub.
    is_path = model.is_absolute() or len(model.parts) > 2 or Path(*model.parts[:1]).exists()
    if is_path and not is_foreign:
        return None
    if not is_foreign and (CONF / "model" / f"{model}.yaml").is_file():
        return compose([f"model={model}"])
    name = str(model.absolute() if is_foreign else model)
    return compose(["model=auto"]).with_values({"search.models": [name]})


def exit_status(unreadable: int) -> int:
    if unreadable:
        terminal.say(f"{unreadable} image(s) could not be read; the rest are done.", stderr=True)
    return int(unreadable > 0)


def evaluate_command(options: argparse.Namespace) -> None:
    from finetune_app.inference.evaluate import score_labelled

    data = _data_keys(options)
    scores = score_labelled(_predictor(options), options.labelled, options.split, data)
    print(to_json(scores, indent=1))


def _data_keys(options: argparse.Namespace) -> dict[str, Any]:
    """The keys of `data` that the overrides set, read just as for training."""
    overrides = options.overrides
    flags = {"skip_unreadable": True} if options.skip_unreadable else {}
    if not overrides:
        return flags
    from finetune_app.cli.composing import compose

    if other := [word for word in overrides if not word.startswith("data.") or "=" not in word]:
        raise UserError(f"Give one folder or file, then data.KEY=VALUE, not {other[0]}.")
    data = compose(["data=csv", "data.labels=unused", *overrides]).data
    keys = (word.partition("=")[0].split(".")[1] for word in overrides)
    return {key: getattr(data, key) for key in keys} | flags


def export_command(options: argparse.Namespace) -> None:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("ONNX export needs the onnx extra: pip install onnx onnxscript onnxruntime")
    if not options.check and (options.int8 or options.split or options.overrides):
        raise UserError(
            "--int8, --split and data.KEY=VALUE need --check with labelled photos. "
            "int8 can ruin a model without an error, so it is always measured."
        )
    require_writable(options.output, "ONNX export")
    from finetune_app.inference.export import export_onnx
    from finetune_app.inference.predictor import Predictor

    predictor = Predictor.on_cpu(options.model, options.trust_code)
    labelled = (options.check, options.split, _data_keys(options)) if options.check else None
    terminal.say(export_onnx(predictor, options.output, options.end_to_end, options.int8, labelled))

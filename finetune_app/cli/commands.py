"""The `finetune-app` command."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, explain
from finetune_app.core.files import replacing, require_writable, to_json
from finetune_app.core.run_folder import RunFolder

# The commands that need only a model folder: predict, evaluate, embed, suggest and export.


if TYPE_CHECKING:
    from finetune_app.core.config import Config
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
    from finetune_app.extras.suggest.sheet import require_replaceable

    require_replaceable(options.output)
    from finetune_app.extras.suggest.command import suggest, untrained
    from finetune_app.models.origin import model_path

    if config := _backbone_named(options.model):
        predictor = untrained(config, options.images, options.batch_size, options.precision)
        model = None
    else:
        predictor, model = _predictor(options), model_path(options.model).resolve()
    asked = options.images, options.labelled, options.count, options.output
    return exit_status(suggest(predictor, model, *asked))


def _backbone_named(model: Path) -> "Config | None":
    """For an option of `model=`, or a name as in `search.models`. None for a path of ours."""
    from finetune_app.cli.compose import CONF, compose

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
    from finetune_app.cli.compose import compose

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


# The `finetune-app` command.


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["train"]:  # Hydra reads all the rest, --help too
        from finetune_app.cli.train import train

        sys.argv[1:] = words[1:]
        train()
        return 0
    parser = _parser()
    options, rest = parser.parse_known_args(words)
    if "overrides" in options and not any(word.startswith("-") for word in rest):
        options.overrides += rest  # argparse gives up on positionals after an option
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return options.command(options) or 0
    except BrokenPipeError:
        return 1
    except (UserError, OSError) as error:
        terminal.say(f"Error: {explain(error)}", stderr=True)
        return 1
    except KeyboardInterrupt:
        return 130


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def _threshold(text: str) -> tuple[str | None, float]:
    name, named, number = text.rpartition("=")
    try:
        return name if named else None, float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like 0.8 or CLASS=0.3, not {text}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finetune-app",
        description="Fine-tune image models, and use them.",
        epilog="To train on several GPUs: torchrun --nproc-per-node gpu -m finetune_app OVERRIDES",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, run: Callable[..., int | None], about: str, *parents: argparse.ArgumentParser
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, parents=parents, help=about)
        command.set_defaults(command=run)
        return command

    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", type=_path, help="a model folder, such as runs/NAME/model")
    model.add_argument("--trust-code", action="store_true", help="run code that the folder names")
    batches = argparse.ArgumentParser(add_help=False, parents=[model])
    batches.add_argument("--batch-size", type=_count, default=32)
    batches.add_argument(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="default: 16 bits on a GPU, except for regression",
    )

    plan = add("plan", _plan, "show what a run would do, and train nothing")
    plan.add_argument("overrides", nargs="*", help="as for training")
    plan.add_argument("--ranks", type=_count, help="default: one for each GPU, or 1")
    plan.add_argument("--config-dir", type=_path, help="a folder with your own configs")

    commands.add_parser("train", help="train in one process")

    resume = add("resume", _resume, "go on with a run, from its folder alone")
    resume.add_argument("run", type=_path)
    resume.add_argument("overrides", nargs="*", help="such as engine=ddp or thaw.stretch=2")
    resume.add_argument("--trust-code", action="store_true", help="run code that the run names")

    report = add("report", _report, "write the HTML report of runs or of a sweep")
    report.add_argument("runs", type=_path, nargs="+")
    report.add_argument(
        "--output", type=_path, help="default: FOLDER/report.html, or comparison.html"
    )

    explain = add("explain", _explain, "draw heat maps", model)
    explain.add_argument("images", type=_path, nargs="+")
    explain.add_argument("--output", type=_path, default="heat", help="a folder")
    explain.add_argument("--label", help="the class, label or target. Default: the likeliest")

    predict = add("predict", predict_command, "label files and folders", batches)
    predict.add_argument("images", type=_path, nargs="+")
    predict.add_argument("--output", type=_path, help="default: standard output")
    predict.add_argument("--format", choices=["csv", "jsonl"], help="default: by --output, or csv")
    predict.add_argument("--top-k", type=_count, default=1, help="labels for each image")
    predict.add_argument("--probabilities", action="store_true", help="add those of all classes")
    predict.add_argument(
        "--threshold",
        type=_threshold,
        action="append",
        default=[],
        metavar="[CLASS=]P",
        help="the probability that this class, or any, needs; may be repeated",
    )
    predict.add_argument(
        "--spots", type=_count, default=0, help="list a patch model's strongest spots"
    )

    evaluate = add("evaluate", evaluate_command, "score labelled images", batches)
    evaluate.add_argument("labelled", type=_path, help="class folders, or a label file")

    embed = add("embed", embed_command, "write each image's features", batches)
    embed.add_argument("images", type=_path, nargs="+")
    embed.add_argument("--output", type=_path, default="embeddings.npz")

    suggest = add("suggest", suggest_command, "choose what to label next", batches)
    suggest.epilog = "With no labels yet, give a backbone's name as the model, such as resnet18."
    suggest.add_argument("images", type=_path, nargs="+", help="or a file of embed")
    suggest.add_argument("--count", type=_count, default=50)
    suggest.add_argument("--output", type=_path, default="next.csv")
    suggest.add_argument(
        "--labelled",
        type=_path,
        action="append",
        default=[],
        help="a folder or label file whose images have labels already; may be repeated",
    )

    export = add("export", export_command, "write an ONNX file", model)
    export.add_argument("--format", choices=["onnx"], default="onnx")
    export.add_argument("--output", type=_path, default="model.onnx")
    export.add_argument(
        "--end-to-end", action="store_true", help="from raw pixels to probabilities and novelty"
    )
    export.add_argument("--int8", action="store_true", help="quantise, if --check bears it out")
    export.add_argument(
        "--check", type=_path, help="class folders or a label file to measure the file on"
    )

    for command in (predict, explain):
        command.add_argument(
            "--full-resolution",
            action="store_true",
            help="a patch model sees images of any size at the scale of its training images",
        )
    for command in (evaluate, export):
        command.add_argument("overrides", nargs="*", help="data.KEY=VALUE, as for training")
        command.add_argument("--split", choices=["train", "validation", "test"], help="only this")
        command.add_argument("--skip-unreadable", action="store_true")
    return parser


def _plan(options: argparse.Namespace) -> None:
    from finetune_app.cli.compose import compose

    config = compose(options.overrides, options.config_dir)
    from finetune_app.run.preview import show_plan

    show_plan(config, options.ranks)


def _resume(options: argparse.Namespace) -> None:
    from finetune_app.cli.train import resume

    resume(options.run, options.overrides, options.trust_code)


def _report(options: argparse.Namespace) -> None:
    from finetune_app.report.page import write_report

    named = [RunFolder(path) for path in options.runs]
    output = options.output or (named[0].report if len(named) == 1 else Path("comparison.html"))
    write_report([run for folder in named for run in folder.jobs() or [folder]], output)
    terminal.say(f"Wrote {output}")


def _explain(options: argparse.Namespace) -> int:
    from finetune_app.extras.review.heat import explain_images
    from finetune_app.inference.predictor import Predictor

    asked = Predictor.open(options.model, options.trust_code), options.images, options.label
    return exit_status(
        explain_images(*asked, options.output, utf8_stdout(), options.full_resolution)
    )

"""`finetune-app`: everything but training."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.files import replacing, to_json

if TYPE_CHECKING:
    from finetune_app.models.model_folder import Classifier


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if options.command is _plan and not any(word.startswith("-") for word in rest):
        options.overrides += rest  # argparse gives up on positionals after an option
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    sys.path.append(os.getcwd())  # for a `_target_` in the user's own file
    try:
        return options.command(options) or 0
    except BrokenPipeError:
        return 1
    except (UserError, OSError) as error:
        terminal.say(f"Error: {error}", stderr=True)
        return 1
    except KeyboardInterrupt:
        return 130


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finetune-app",
        description="Plan runs, and use their models.",
        epilog="To train: torchrun --nproc-per-node 2 -m finetune_app +experiment=quickstart",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", type=_path, help="a model folder, such as runs/NAME/model")
    model.add_argument("--trust-code", action="store_true", help="call a _target_ function")
    batches = argparse.ArgumentParser(add_help=False, parents=[model])
    batches.add_argument("--batch-size", type=_count, default=32)

    plan = commands.add_parser("plan", help="show what a run would do, and train nothing")
    plan.add_argument("overrides", nargs="*", help="as for training")
    plan.add_argument("--ranks", type=_count, help="default: one for each GPU, or 1")
    plan.add_argument("--config-dir", type=_path, help="a folder with your own configs")
    plan.set_defaults(command=_plan)

    predict = commands.add_parser("predict", parents=[batches], help="label files and folders")
    predict.add_argument("images", type=_path, nargs="+")
    predict.add_argument("--output", type=_path, help="default: standard output")
    predict.add_argument("--format", choices=["csv", "jsonl"], help="default: by --output, or csv")
    predict.add_argument("--top-k", type=_count, default=1, help="labels for each image")
    predict.set_defaults(command=_predict)

    evaluate = commands.add_parser("evaluate", parents=[batches], help="score class folders")
    evaluate.add_argument("folder", type=_path)
    evaluate.add_argument("--skip-unreadable", action="store_true")
    evaluate.set_defaults(command=_evaluate)

    export = commands.add_parser("export", parents=[model], help="write an ONNX file")
    export.add_argument("--format", choices=["onnx"], default="onnx")
    export.add_argument("--output", type=_path, default="model.onnx")
    export.set_defaults(command=_export)

    report = commands.add_parser("report", help="write the HTML report of one run or several")
    report.add_argument("runs", type=_path, nargs="+")
    report.add_argument("--output", type=_path, help="default: RUN/report.html, or comparison.html")
    report.set_defaults(command=_report)
    return parser


def _classifier(options: argparse.Namespace) -> "Classifier":
    from finetune_app.models.model_folder import read_model

    return read_model(options.model, options.trust_code)


def _plan(options: argparse.Namespace) -> None:
    from finetune_app.cli.composing import compose

    config = compose(options.overrides, options.config_dir)
    from finetune_app.run.plan import show_plan

    show_plan(config, options.ranks)


def _predict(options: argparse.Namespace) -> int:
    from finetune_app.inference.predict import predict

    output, classifier = options.output, _classifier(options)
    by_suffix = output and output.suffix.lower() in (".jsonl", ".json", ".ndjson")
    as_json = options.format == "jsonl" if options.format else bool(by_suffix)
    settings = (as_json, options.top_k, options.batch_size)
    if output:
        with (
            replacing(output) as scratch,
            scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            unreadable = predict(classifier, options.images, file, *settings)
    else:
        unreadable = predict(classifier, options.images, sys.stdout, *settings)
    if unreadable:
        terminal.say(f"{unreadable} image(s) could not be read; the rest are done.", stderr=True)
    return int(unreadable > 0)


def _evaluate(options: argparse.Namespace) -> None:
    from finetune_app.data.walk import existing_folder
    from finetune_app.inference.evaluate import evaluate

    folder = existing_folder(options.folder, "The folder to score")
    scores = evaluate(_classifier(options), folder, options.skip_unreadable, options.batch_size)
    print(to_json(scores, indent=1))


def _export(options: argparse.Namespace) -> None:
    from finetune_app.inference.export import export_onnx

    difference = export_onnx(_classifier(options), options.output)
    terminal.say(f"Wrote {options.output}. onnxruntime agrees with PyTorch to {difference:.1e}.")


def _report(options: argparse.Namespace) -> None:
    from finetune_app.report.page import write_report
    from finetune_app.runtime.run_folder import RunFolder

    folders = [RunFolder(path) for path in options.runs]
    output = options.output or (folders[0].report if len(folders) == 1 else Path("comparison.html"))
    write_report(folders, output)
    terminal.say(f"Wrote {output}")

"""The `finetune-app` command: `main`, a function for each subcommand, and the parser.

Each function imports what it needs, and only after its cheap checks. Importing torch takes
seconds, which neither `--help` nor a mistyped option should wait for.
"""

import argparse
import io
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from finetune_app.core import terminal
from finetune_app.core.errors import UserError, counted, explain, listing
from finetune_app.core.files import TEXT_OPTIONS, require_writable, to_json, writing_text
from finetune_app.core.imports import loading_libraries
from finetune_app.core.run_folder import RunFolder

if TYPE_CHECKING:
    from finetune_app.inference.predictor import Predictor

_IMAGES_HELP = "image files, folders and zip archives"
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["train"]:
        from finetune_app.cli.train import train

        sys.argv[1:] = words[1:]  # Hydra reads all the rest from there, --help too
        train()
        return 0

    if words[:1] in (["plan"], ["resume"]):
        from finetune_app.cli.flags import as_overrides

        words = as_overrides(words)
    options = _parse(words)
    try:
        return options.command(options) or 0
    except BrokenPipeError:
        return 1
    except (UserError, OSError) as error:
        terminal.say(f"Error: {explain(error)}", stderr=True)
        return 1
    except KeyboardInterrupt:
        return 130


def _plan(options: argparse.Namespace) -> None:
    from finetune_app.cli.compose import compose

    config = compose(options.overrides, options.config_dir)

    with loading_libraries():
        import timm  # noqa: F401

        from finetune_app.run.preview import show_plan

    show_plan(config, options.ranks)


def _resume(options: argparse.Namespace) -> None:
    from finetune_app.cli.train import resume

    resume(options.run, options.overrides, options.trust_code)


def _report(options: argparse.Namespace) -> None:
    with loading_libraries():
        from finetune_app.report.page import write_report

    folders = [RunFolder(path) for path in options.runs]
    runs = []
    for folder in folders:
        runs += folder.jobs() or [folder]  # a sweep stands for its jobs
    default_output = folders[0].report if len(folders) == 1 else Path("comparison.html")
    output = options.output or default_output
    write_report(runs, output)
    terminal.say(f"Wrote {output}")


def _explain(options: argparse.Namespace) -> int:
    with loading_libraries():
        from finetune_app.extras.review.heat import explain_images

    predictor = _open_predictor(options)
    unreadable = explain_images(
        predictor,
        options.images,
        options.label,
        options.output,
        _utf8_stdout(),
        options.full_resolution,
    )
    terminal.say(f"Wrote the heat maps into {options.output}", stderr=True)
    return _exit_status(unreadable)


def _predict(options: argparse.Namespace) -> int:
    with loading_libraries():
        from finetune_app.inference.predict import write_predictions
        from finetune_app.tasks.task import PredictOptions

    class_thresholds = dict(options.threshold)
    default_threshold = class_thresholds.pop(None, None)
    predict_options = PredictOptions(
        options.top_k, options.probabilities, default_threshold, class_thresholds
    )

    as_json = options.format == "jsonl"
    if options.output:
        require_writable(options.output, "list of predictions")
        if not options.format:
            as_json = options.output.suffix.lower() in _JSON_SUFFIXES

    predictor = _open_predictor(options)
    with writing_text(options.output) if options.output else nullcontext(_utf8_stdout()) as output:
        unreadable = write_predictions(
            predictor,
            options.images,
            predict_options,
            output,
            as_json,
            options.spots,
            options.full_resolution,
        )
    if options.output:
        terminal.say(f"Wrote {options.output}")
    return _exit_status(unreadable)


def _evaluate(options: argparse.Namespace) -> None:
    with loading_libraries():
        from finetune_app.inference.evaluate import score_labelled, show_scores

    data_keys = _data_keys(options)
    predictor = _open_predictor(options)
    scores = score_labelled(predictor, options.labelled, options.split, data_keys, options.output)
    _print_result(scores, show_scores)


def _compare(options: argparse.Namespace) -> None:
    if options.output:
        require_writable(options.output, "comparison")
    with loading_libraries():
        from finetune_app.extras.compare.comparison import compare_models
        from finetune_app.extras.compare.output import show, write_page

    data_keys = _data_keys(options)
    old = _open_predictor(options, options.old)
    new = _open_predictor(options, options.new)
    comparison = compare_models(old, new, options.labelled, options.split, data_keys)
    result = comparison.result
    _print_result(result, show)
    if options.output:
        write_page(comparison, str(options.old), str(options.new), options.output)
        terminal.say(f"Wrote {options.output}", stderr=True)

    if not options.fail_if_worse:
        return
    if result["verdict"] == "worse":
        raise UserError("The new model is worse (--fail-if-worse).")
    if lost := [name for name, row in result["dropped_classes"].items() if row["samples"]]:
        raise UserError(f"The new model has lost classes (--fail-if-worse):{listing(lost)}")


def _print_result(result: dict[str, Any], show: Callable[[dict[str, Any]], None]) -> None:
    """As tables for a person, and as JSON for a program."""
    if sys.stdout.isatty():
        show(result)
    else:
        print(to_json(result, indent=1))


def _embed(options: argparse.Namespace) -> int:
    with loading_libraries():
        from finetune_app.inference.predict import write_embeddings

    require_writable(options.output, "file of embeddings")
    unreadable = write_embeddings(_open_predictor(options), options.images, options.output)
    terminal.say(f"Wrote {options.output}")
    return _exit_status(unreadable)


def _suggest(options: argparse.Namespace) -> int:
    with loading_libraries():
        from finetune_app.extras.suggest.sheet import check_request

    check_request(options.output, options.count)

    with loading_libraries():
        from finetune_app.cli.compose import backbone_config
        from finetune_app.extras.suggest.command import suggest, untrained
        from finetune_app.models.origin import model_path

    config = backbone_config(options.model)
    if config:
        predictor = untrained(config, options.images, options.batch_size, options.precision)
        model_folder = None
    else:
        predictor = _open_predictor(options)
        model_folder = model_path(options.model).resolve()
    unreadable = suggest(
        predictor, model_folder, options.images, options.labelled, options.count, options.output
    )
    return _exit_status(unreadable)


def _zero_shot(options: argparse.Namespace) -> None:
    with loading_libraries():
        from finetune_app.extras.zero_shot.api import with_descriptions, zero_shot

    names = options.names
    if options.descriptions:
        names = with_descriptions(names, options.descriptions)
    model = zero_shot(names, options.output, options.model)
    terminal.say(
        f"Wrote {model}, with {len(names):,} classes. It has no scores yet.\n"
        f"Next: finetune-app suggest {shlex.quote(str(model))} PHOTOS"
    )


def _export(options: argparse.Namespace) -> None:
    from finetune_app.inference.export_options import check_export_options

    needs_check = bool(options.int8 or options.split or options.overrides)
    check_export_options(options.output, needs_check, has_check=bool(options.check))

    with loading_libraries():
        from finetune_app.inference.export import export_onnx
        from finetune_app.inference.predictor import Predictor

        predictor = Predictor.on_cpu(options.model, options.trust_code)
    labelled = None
    if options.check:
        labelled = (options.check, options.split, _data_keys(options))
    report = export_onnx(predictor, options.output, options.end_to_end, options.int8, labelled)
    terminal.say(report)


def _open_predictor(options: argparse.Namespace, model: Path | None = None) -> "Predictor":
    with loading_libraries():  # the model's own library too
        from finetune_app.core.hardware import count_parameters, tune_allocator, tune_gpu
        from finetune_app.inference.predictor import Predictor

        predictor = Predictor.open(
            model or options.model, options.trust_code, options.batch_size, options.precision
        )
    tune_allocator(count_parameters(predictor.module))
    if next(predictor.module.parameters()).device.type != "cpu":
        tune_gpu()
    return predictor


def _data_keys(options: argparse.Namespace) -> dict[str, Any]:
    """The keys of `data` that the command sets, read just as for training."""
    values = {}
    if options.overrides:
        from finetune_app.cli.compose import compose

        for override in options.overrides:
            if not override.startswith("data.") or "=" not in override:
                raise UserError(f"Give one folder or file, then data.KEY=VALUE, not {override}.")
        data = compose(["data=csv", "data.labels=unused", *options.overrides]).data
        for override in options.overrides:
            key = override.partition("=")[0].split(".")[1]
            values[key] = getattr(data, key)
    if options.skip_unreadable:
        values["skip_unreadable"] = True
    return values


def _utf8_stdout() -> TextIO:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(**TEXT_OPTIONS)
    return sys.stdout


def _exit_status(unreadable: int) -> int:
    if not unreadable:
        return 0
    terminal.say(
        f"{counted(unreadable, 'image')} could not be read; the rest are done.", stderr=True
    )
    return 1


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _parser()
    options, leftover = parser.parse_known_args(words)
    has_unknown_option = any(word.startswith("-") for word in leftover)
    if "overrides" in options and not has_unknown_option:
        options.overrides += leftover  # argparse gives up on positionals after an option
    elif leftover:
        parser.error(f"unrecognized arguments: {' '.join(leftover)}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finetune-app",
        description="Fine-tune image models, and use them.",
        epilog="To train on several GPUs: torchrun --nproc-per-node gpu -m finetune_app OVERRIDES",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, function: Callable[..., int | None], summary: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary)
        command.set_defaults(command=function)
        return command

    plan = add_command(
        "plan", _plan, "check the data and show what a run would do, without training"
    )
    plan.add_argument("overrides", nargs="*", help="as for training")
    plan.add_argument("--ranks", type=_count, help="default: one for each GPU, or 1")
    plan.add_argument("--config-dir", type=_path, help="a folder with your own configs")

    commands.add_parser(
        "train", help="train in one process, with Hydra's overrides and flags"
    )  # only for the help: see `main`

    resume = add_command("resume", _resume, "go on with a run, from its folder alone")
    resume.add_argument("run", type=_path, help="the run folder")
    resume.add_argument("overrides", nargs="*", help="such as engine=ddp or thaw.stretch=2")
    resume.add_argument("--trust-code", action="store_true", help="run code that the run names")

    report = add_command("report", _report, "write the HTML report of runs or of a sweep")
    report.add_argument("runs", type=_path, nargs="+", help="run folders, or a sweep's folder")
    report.add_argument(
        "--output", type=_path, help="default: FOLDER/report.html, or comparison.html"
    )

    explain = add_command("explain", _explain, "draw heat maps of where the model looked")
    _add_model_arguments(explain)
    explain.set_defaults(batch_size=1, precision="auto")
    explain.add_argument("images", type=_path, nargs="+", help=_IMAGES_HELP)
    explain.add_argument("--output", type=_path, default="heat", help="a folder for the pictures")
    explain.add_argument("--label", help="the class, label or target. Default: the likeliest")
    _add_full_resolution_argument(explain)

    predict = add_command("predict", _predict, "label files and folders")
    _add_model_arguments(predict)
    _add_batch_arguments(predict)
    predict.add_argument("images", type=_path, nargs="+", help=_IMAGES_HELP)
    predict.add_argument("--output", type=_path, help="default: standard output")
    predict.add_argument("--format", choices=["csv", "jsonl"], help="default: by --output, or csv")
    predict.add_argument(
        "--top-k", type=_count, default=1, help="how many labels to give for each image"
    )
    predict.add_argument(
        "--probabilities", action="store_true", help="add every class's probability"
    )
    predict.add_argument(
        "--threshold",
        type=_threshold,
        action="append",
        default=[],
        metavar="[CLASS=]P",
        help="the probability that this class, or any, needs; may be repeated",
    )
    predict.add_argument(
        "--spots", type=_count, default=0, help="list this many of a patch head's strongest spots"
    )
    _add_full_resolution_argument(predict)

    evaluate = add_command("evaluate", _evaluate, "score labelled images")
    _add_model_arguments(evaluate)
    _add_batch_arguments(evaluate)
    evaluate.add_argument(
        "labelled", type=_path, help="class folders, a zip of them or a label file"
    )
    evaluate.add_argument("--output", type=_path, help="a CSV file with a row for each image")
    _add_data_arguments(evaluate)

    compare = add_command("compare", _compare, "test whether a new model beats an old one")
    _add_model_arguments(compare, "old", "new")
    _add_batch_arguments(compare)
    compare.add_argument(
        "labelled", type=_path, help="class folders, a zip of them or a label file"
    )
    compare.add_argument("--output", type=_path, help="a page of the images that changed")
    compare.add_argument(
        "--fail-if-worse", action="store_true", help="exit with 1 if it is worse, or lost a class"
    )
    _add_data_arguments(compare)

    embed = add_command("embed", _embed, "write each image's features")
    _add_model_arguments(embed)
    _add_batch_arguments(embed)
    embed.add_argument("images", type=_path, nargs="+", help=_IMAGES_HELP)
    embed.add_argument("--output", type=_path, default="embeddings.npz", help="the file to write")

    suggest = add_command("suggest", _suggest, "choose what to label next")
    suggest.epilog = "With no labels yet, give a backbone's name as the model, such as resnet18."
    _add_model_arguments(suggest)
    _add_batch_arguments(suggest)
    suggest.add_argument(
        "images", type=_path, nargs="+", help="files and folders, or a file that embed wrote"
    )
    suggest.add_argument(
        "--count", type=_count, help="default: 50, or one for each class name; at most 10,000"
    )
    suggest.add_argument(
        "--output",
        type=_path,
        default="next.csv",
        help="the CSV, which is never replaced once it is changed",
    )
    suggest.add_argument(
        "--labelled",
        type=_path,
        action="append",
        default=[],
        help="a folder or label file whose images have labels already; may be repeated",
    )

    zero_shot = add_command("zero-shot", _zero_shot, "make a model from the names of its classes")
    zero_shot.add_argument("names", nargs="*", help="of the classes")
    zero_shot.add_argument(
        "--output", type=_path, default="runs/zero-shot", help="the model goes into its model/"
    )
    zero_shot.add_argument(
        "--descriptions",
        type=_path,
        help="a UTF-8 file with lines of 'name: description', which is read in place of the name",
    )
    zero_shot.add_argument(
        "--model", help="a SigLIP or CLIP model with a ViT, by hub id or folder. Default: SigLIP-B"
    )

    export = add_command("export", _export, "write an ONNX file")
    _add_model_arguments(export)
    export.add_argument("--format", choices=["onnx"], default="onnx", help="of the file")
    export.add_argument("--output", type=_path, default="model.onnx", help="the file to write")
    export.add_argument(
        "--end-to-end", action="store_true", help="from raw pixels to probabilities and novelty"
    )
    export.add_argument(
        "--int8", action="store_true", help="quantise to 8 bits, as far as --check shows no loss"
    )
    export.add_argument(
        "--check", type=_path, help="class folders or a label file to measure the file on"
    )
    _add_data_arguments(export)
    return parser


def _add_model_arguments(command: argparse.ArgumentParser, *names: str) -> None:
    for name in names or ["model"]:
        command.add_argument(
            name, type=_path, help="a model folder, or the run folder that holds it"
        )
    command.add_argument(
        "--trust-code", action="store_true", help="allow the code that a model of your own names"
    )


def _add_batch_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--batch-size", type=_count, default=32, help="images at a time")
    command.add_argument(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="auto is 16 bits on a GPU, except for regression",
    )


def _add_data_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("overrides", nargs="*", help="data.KEY=VALUE, as for training")
    command.add_argument(
        "--split", choices=["train", "validation", "test"], help="score only this split"
    )
    command.add_argument(
        "--skip-unreadable", action="store_true", help="score the rest, in place of stopping"
    )


def _add_full_resolution_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--full-resolution",
        action="store_true",
        help="let a patch head see larger images at the scale of its training images",
    )


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def _threshold(text: str) -> tuple[str | None, float]:
    """The class, or None for all of them, and the probability."""
    class_name, equals_sign, number = text.rpartition("=")
    try:
        probability = float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like 0.8 or CLASS=0.3, not {text}") from None
    if not equals_sign:
        return None, probability
    return class_name, probability

"""The `finetune-app` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from finetune_app.cli.model_commands import (
    add_commands,
    add_full_resolution,
    count_argument,
    exit_status,
    model_options,
    path_argument,
    utf8_stdout,
)
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError, explain
from finetune_app.runtime.run_folder import RunFolder


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["train"]:  # Hydra reads all the rest, --help too
        return _train(words[1:])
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finetune-app",
        description="Fine-tune image models, and use them.",
        epilog="To train on several GPUs: torchrun --nproc-per-node gpu -m finetune_app OVERRIDES",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plan = commands.add_parser("plan", help="show what a run would do, and train nothing")
    plan.add_argument("overrides", nargs="*", help="as for training")
    plan.add_argument("--ranks", type=count_argument, help="default: one for each GPU, or 1")
    plan.add_argument("--config-dir", type=path_argument, help="a folder with your own configs")
    plan.set_defaults(command=_plan)

    commands.add_parser("train", help="train in one process")

    resume = commands.add_parser("resume", help="go on with a run, from its folder alone")
    resume.add_argument("run", type=path_argument)
    resume.add_argument("overrides", nargs="*", help="such as engine=ddp or thaw.stretch=2")
    resume.add_argument("--trust-code", action="store_true", help="run code that the run names")
    resume.set_defaults(command=_resume)

    report = commands.add_parser("report", help="write the HTML report of runs or of a sweep")
    report.add_argument("runs", type=path_argument, nargs="+")
    report.add_argument(
        "--output", type=path_argument, help="default: FOLDER/report.html, or comparison.html"
    )
    report.set_defaults(command=_report)

    explain = commands.add_parser("explain", parents=[model_options()], help="draw heat maps")
    explain.add_argument("images", type=path_argument, nargs="+")
    explain.add_argument("--output", type=path_argument, default="heat", help="a folder")
    explain.add_argument("--label", help="the class, label or target. Default: the likeliest")
    add_full_resolution(explain)
    explain.set_defaults(command=_explain)

    add_commands(commands)
    return parser


def _plan(options: argparse.Namespace) -> None:
    from finetune_app.cli.composing import compose

    config = compose(options.overrides, options.config_dir)
    from finetune_app.run.plan import show_plan

    show_plan(config, options.ranks)


def _train(overrides: Sequence[str]) -> int:
    from finetune_app.cli.training import train

    sys.argv[1:] = overrides
    train()
    return 0


def _resume(options: argparse.Namespace) -> None:
    from finetune_app.cli.training import resume

    resume(options.run, options.overrides, options.trust_code)


def _report(options: argparse.Namespace) -> None:
    from finetune_app.report.page import write_report

    named = [RunFolder(path) for path in options.runs]
    output = options.output or (named[0].report if len(named) == 1 else Path("comparison.html"))
    write_report([run for folder in named for run in folder.jobs() or [folder]], output)
    terminal.say(f"Wrote {output}")


def _explain(options: argparse.Namespace) -> int:
    from finetune_app.inference.predictor import Predictor
    from finetune_app.review.explain import explain_images

    asked = Predictor.open(options.model, options.trust_code), options.images, options.label
    return exit_status(
        explain_images(*asked, options.output, utf8_stdout(), options.full_resolution)
    )

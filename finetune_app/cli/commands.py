"""`finetune-app`: everything but training."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from finetune_app.cli.model_commands import add_commands, count_argument, path_argument
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if "overrides" in options and not any(word.startswith("-") for word in rest):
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finetune-app",
        description="Plan runs, and use their models.",
        epilog="To train: torchrun --nproc-per-node 2 -m finetune_app +experiment=quickstart",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plan = commands.add_parser("plan", help="show what a run would do, and train nothing")
    plan.add_argument("overrides", nargs="*", help="as for training")
    plan.add_argument("--ranks", type=count_argument, help="default: one for each GPU, or 1")
    plan.add_argument("--config-dir", type=path_argument, help="a folder with your own configs")
    plan.set_defaults(command=_plan)

    add_commands(commands)

    report = commands.add_parser("report", help="write the HTML report of one run or several")
    report.add_argument("runs", type=path_argument, nargs="+")
    report.add_argument(
        "--output", type=path_argument, help="default: RUN/report.html, or comparison.html"
    )
    report.set_defaults(command=_report)
    return parser


def _plan(options: argparse.Namespace) -> None:
    from finetune_app.cli.composing import compose

    config = compose(options.overrides, options.config_dir)
    from finetune_app.run.plan import show_plan

    show_plan(config, options.ranks)


def _report(options: argparse.Namespace) -> None:
    from finetune_app.report.page import write_report
    from finetune_app.runtime.run_folder import RunFolder

    folders = [RunFolder(path) for path in options.runs]
    output = options.output or (folders[0].report if len(folders) == 1 else Path("comparison.html"))
    write_report(folders, output)
    terminal.say(f"Wrote {output}")

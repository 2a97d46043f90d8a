"""The image's pins and its entry point, without building it."""

import os
import subprocess
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.runs import REPOSITORY

from finetune_app.cli.commands import _parser

EXTRAS = "onnx", "huggingface", "datasets", "dicom", "heic", "peft"


def test_the_pins_satisfy_every_requirement():
    lines = (REPOSITORY / "docker/requirements.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in pairs}
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = (own for name in EXTRAS for own in project["optional-dependencies"][name])
    for wanted in map(Requirement, [*project["dependencies"], *extras]):
        assert pins[canonicalize_name(wanted.name)] in wanted.specifier


def test_the_entry_point_passes_every_command_on():
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.defpath}"
    commands = _parser()._subparsers._group_actions[0].choices
    for command in commands.keys() - {"train"}:  # its help is that of the overrides
        words = REPOSITORY / "docker/entrypoint.sh", command, "--help"
        shown = subprocess.run(words, env={"PATH": path}, capture_output=True, text=True).stdout
        assert shown.startswith(f"usage: finetune-app {command}")

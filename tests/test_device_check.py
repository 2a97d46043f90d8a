"""benchmarks/device_check.py, which here checks the whole product on the stand-in device."""

import io
import json
import subprocess
import sys
from importlib import import_module

import pytest
from support.devices import STAND_IN, DeviceRanks, why_missing
from support.runs import REPOSITORY

from finetune_app.cli.commands import _parser
from finetune_app.training.optimizer import PhasedOptimizer

sys.path.append(str(REPOSITORY / "benchmarks"))

needs_the_stand_in = pytest.mark.skipif(bool(why_missing(STAND_IN)), reason="needs a C++ compiler")


def _check(*arguments):
    output = io.StringIO()
    status = import_module("device_check").main(["--stand-in", *arguments], output)
    return status, json.loads(output.getvalue())


@pytest.mark.slow
@needs_the_stand_in
def test_every_part_runs_and_passes():
    status, result = _check()
    errors = "\n".join(part.get("error", "") for part in result["parts"].values())
    assert (status, result["failed"], result["not_run"]) == (0, [], []), errors
    commands = _parser()._subparsers._group_actions[0].choices
    assert {f"command/{name}" for name in commands} <= result["parts"].keys()
    assert {"head/depths", "task/regression", "engine/fsdp2"} <= result["parts"].keys()


def _plant(_world, fault):
    step = PhasedOptimizer.step

    def faulty(optimizer, rates, skip):
        if fault == "a wait":
            skip.item()
        step(optimizer, [1.1 * rate for rate in rates] if fault == "a result" else rates, skip)

    PhasedOptimizer.step = faulty


@needs_the_stand_in
@pytest.mark.parametrize(
    ("fault", "part", "sign"),
    [("a wait", "waits/single", "_local_scalar_dense"), ("a result", "task/regression", "is off")],
)
def test_a_planted_fault_fails_its_part_and_a_skipped_part_is_named(monkeypatch, fault, part, sign):
    def planted(*arguments):
        ranks = DeviceRanks(*arguments)
        ranks.one.call(_plant, fault)
        return ranks

    monkeypatch.setattr("support.devices.DeviceRanks", planted)
    status, result = _check("--only", part)
    assert (status, result["failed"]) == (1, [part])
    assert sign in result["parts"][part]["error"]
    assert "search" in result["not_run"]


@needs_the_stand_in
def test_parts_that_did_not_run_fail_the_check(monkeypatch):
    monkeypatch.setitem(import_module("device_parts").PARTS, "search", lambda _: None)
    status, result = _check("--only", "search")
    assert (status, result["passed"], result["failed"]) == (1, False, [])


def test_without_hydra_it_fails_and_says_so():
    script = "import runpy, sys; sys.modules['hydra'] = None; runpy.run_path(sys.argv[1])"
    command = [sys.executable, "-c", script, REPOSITORY / "benchmarks/device_check.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "Cannot check without hydra-core.\n")

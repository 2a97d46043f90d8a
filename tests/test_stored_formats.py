"""What a release stored opens in every later one. Never regenerate a fixture: add one."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support.runs import THREE_PHASES, Run, assert_same_weights, train_here

from finetune_app.cli.commands import main
from finetune_app.cli.composing import compose
from finetune_app.runtime.files import FORMAT_VERSION
from finetune_app.runtime.world import World

FIXTURES = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"v{request.param}", tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_resumes_to_the_weights_that_its_release_reached(stored):
    train_here(World(), compose(stored["overrides"]))
    run = Run(Path("run"))
    assert run.events("resume")[0]["step"] == stored["stopped_at"]
    weights = run.final_weights()
    expected = {key: weights[key].new_tensor(value) for key, value in stored["weights"].items()}
    assert_same_weights(weights, expected, 1e-4)


def test_a_stored_model_and_run_open(stored, capsys):
    assert main(["evaluate", "run/model", "photos/val"]) == 0
    scores, summary = json.loads(capsys.readouterr().out), Run(Path("run")).summary
    assert scores["confusion_matrix"] == summary["validation"]["confusion_matrix"]
    assert main(["report", "run"]) == 0
    assert f"{scores['accuracy']:.1%}" in Path("run/report.html").read_text("utf-8")


def test_every_record_carries_its_format_version(runs):
    run = runs.train("run")
    records = [json.loads(path.read_text()) for path in run.path.rglob("*.json")]
    records += [yaml.safe_load((run.path / "config.yaml").read_text()), run.events()[0]]
    assert {record["format_version"] for record in records} == {FORMAT_VERSION}


@pytest.mark.parametrize(("rules", "steps"), [("format1", 6), ("auto", 10)])
def test_a_released_run_keeps_the_value_that_its_preset_had(runs, rules, steps):
    """In a run of today's format, the old value was typed, and may grow like any length."""
    command = runs.overrides("run", "thaw.stretch=0.1")
    command.remove(THREE_PHASES)
    as_released = [
        "thaw.phases.0.solve='false'",
        "thaw.phases.1.min_steps=60",
        f"data.rules={rules}",
    ]
    train_here(World(), compose([*command, *as_released, "run.max_steps=22"]))
    train_here(World(), compose(command))
    phases = Run(runs.folder / "run").summary["phases"]
    assert [phase["steps"] for phase in phases] == [20, steps, 6]

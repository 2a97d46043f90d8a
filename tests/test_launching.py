"""The commands `train` and `resume`, sweeps, and an output that nobody reads."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.ranks import CONTEXT, TIMEOUT
from support.runs import Run, assert_same_weights

from finetune_app.cli.commands import main
from finetune_app.cli.compose import compose
from finetune_app.cli.resume import enter_run, run_named_alone
from finetune_app.core.errors import UserError


def _main(directory, log, arguments):
    os.chdir(directory)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.exit(main(arguments))


def _command(runs, directory, *arguments):
    """In a process of its own, as these commands change directory and exit."""
    directory.mkdir(exist_ok=True)
    words = [str(word) for word in arguments]
    process = CONTEXT.Process(target=_main, args=(directory, runs.folder / "output.txt", words))
    process.start()
    process.join(TIMEOUT)
    return process.exitcode


@pytest.mark.slow
def test_a_run_resumes_from_its_folder_alone_in_another_directory(runs):
    project = runs.folder / "project"
    elsewhere = runs.folder / "elsewhere"
    shutil.copytree(runs.photos, project / "${photos}")
    (project / "my_net.py").write_text("from support.nets import Net as Mine")
    relative = ("data.root=${photos}", "run.dir=runs/a", "model._target_=my_net.Mine")
    overrides = runs.overrides(None, *relative, "run.max_steps=3")
    assert _command(runs, project, "train", *overrides) == 0, runs.output

    more = ("../project/runs/a", "run.max_steps=7", "cache.dir=here")
    assert _command(runs, elsewhere, "resume", *more) == 0, runs.output
    assert (elsewhere / "here").is_dir()
    as_under_torchrun = ("run.dir=../project/runs/a", "engine=single")
    assert _command(runs, elsewhere, "train", *as_under_torchrun) == 0, runs.output
    run = Run(project / "runs/a")
    assert [event["step"] for event in run.events("resume")] == [3, 7]
    assert_same_weights(run.final_weights(), runs.train("whole").final_weights())

    assert _command(runs, elsewhere, "resume", run.path, "seed=1") == 1
    assert runs.output.count(": was ") == 1
    assert "seed: was 0, is 1" in runs.output


def test_only_keys_that_may_change_bring_in_the_stored_config(runs):
    run = runs.train("0", "run.max_steps=1")
    named = f"run.dir={run.path}"
    assert run_named_alone([named, "tracker=none", "thaw.stretch=2"]) == run.path
    for others in (["seed=1"], ["+experiment=folder"], ["--cfg", "job"], ["--multirun"]):
        assert run_named_alone([named, *others]) is None
    assert run_named_alone([f"run.dir={runs.folder / 'new'}"]) is None
    with pytest.raises(UserError, match="not a run folder"):
        enter_run(runs.folder / "new", [])
    with pytest.raises(UserError, match="holds a sweep"):
        enter_run(runs.folder, [])


@pytest.mark.parametrize(
    "file", ["request.yaml", "config.yaml", "start/start.json", "decisions.json", "summary.json"]
)
def test_a_resume_imports_no_code_that_any_of_its_files_names(runs, monkeypatch, file):
    run = runs.train("run", "run.max_steps=1")
    (run.path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(run.path)
    monkeypatch.syspath_prepend(run.path)
    enter_run(run.path, [])
    path = run.path / file
    named = {"_target_": "planted.Code", "lr": 1}
    if file == "decisions.json":
        path.write_text(json.dumps({"decisions": {"1": [{"phases": [{"optim": named}]}]}}))
    elif file == "summary.json":  # as a fold's has it, for the shipped model
        path.write_text(json.dumps(run.summary | {"recipe": [{"optim": named}]}))
    elif file == "start/start.json":
        record = json.loads(path.read_text())
        record["architecture"] |= {"library": "custom", "name": "planted.Code"}
        path.write_text(json.dumps(record))
    else:
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"optim": named}))
    with pytest.raises(UserError, match=r"calls planted\.Code"):
        enter_run(run.path, [])
    enter_run(run.path, [], trust_code=True)


def test_a_class_or_a_column_may_have_the_name_of_a_key_that_calls_code(runs, tmp_path):
    names = "_target_", "trust_code"
    rows = (
        f"{path},{names[n % 2]},{n / 2}\n" for n, path in enumerate(runs.photos.glob("train/*/*"))
    )
    (tmp_path / "labels.csv").write_text("".join(["file,_target_,trust_code\n", *rows]))
    data = "data=csv", f"data.labels={tmp_path / 'labels.csv'}", "run.max_steps=1"
    columns = "data.label_column=[_target_,trust_code]", "+data.column_kinds.trust_code=number"
    run = runs.train("run", *data, "task=multi_output", *columns)
    assert set(run.summary["validation"]["outputs"]["_target_"]["per_class"]) == set(names)
    assert enter_run(run.path, []).data.column_kinds == {"trust_code": "number"}


def test_a_run_of_format_1_finds_its_starting_directory(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "project")
    monkeypatch.chdir(tmp_path)
    config = enter_run(Path("project/run"), [])
    assert Path(config.data.root).samefile(tmp_path / "project/photos")
    assert Path(config.run.dir).samefile(tmp_path / "project/run")


def test_a_sweep_ends_with_a_table_and_its_folder_gives_a_report(runs):
    overrides = runs.overrides("sweep", "optim.lr=0.02,0.001", "run.max_steps=2")
    assert _command(runs, runs.folder, "train", "--multirun", *overrides) == 0, runs.output
    rows = [line.split() for line in runs.output.splitlines() if "optim.lr=" in line]
    assert [row[1] for row in rows] == ["optim.lr=0.02", "optim.lr=0.001"]
    for row in rows:
        assert f"{Run(Path(row[0])).summary['validation']['accuracy']:.1%}" in row
    assert main(["report", str(runs.folder / "sweep")]) == 0
    assert "2 runs compared" in (runs.folder / "sweep/report.html").read_text("utf-8")


def _sweep(runs, *extra):
    """Not forked as other commands are: a forked process would wait for the idle workers."""
    words = runs.overrides("sweep", "run.max_steps=2", *extra)
    command = [sys.executable, "-m", "finetune_app", "--multirun", *words]
    return subprocess.run(command, cwd=runs.folder, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    "launcher", ["joblib", pytest.param("submitit_local", marks=pytest.mark.slow)]
)
def test_jobs_in_other_processes_each_get_a_folder_and_a_row_of_the_table(runs, launcher):
    options = ["hydra.launcher.n_jobs=2"] if launcher == "joblib" else []
    done = _sweep(runs, "optim.lr=0.02,0.001", f"hydra/launcher={launcher}", *options)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    for job, rate in enumerate((0.02, 0.001)):
        run = Run(runs.folder / f"sweep/{job}")
        assert f"lr: {rate}\n" in (run.path / "config.yaml").read_text()
        score = f"{run.summary['validation']['accuracy']:.1%}"
        assert [str(run.path), f"optim.lr={rate}", score] in [row[:3] for row in rows]
    assert done.stdout.count("Best: ") == 1
    if launcher == "submitit_local":
        kept = [path for path in runs.folder.glob("sweep/submitit/*/*") if path.stat().st_size]
        assert sorted(path.suffix for path in kept if path.suffix != ".err") == [".out", ".out"]


@pytest.mark.slow
def test_a_job_that_fails_under_submitit_gives_its_one_message(runs):
    done = _sweep(runs, "hydra/launcher=submitit_local", "data.root=nowhere")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: Job 0 failed: data.root does not exist")
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_optuna_steers_by_the_score_and_never_towards_the_worst(runs):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "optim.lr=interval(0.001,0.1)"
    done = _sweep(runs, *search)
    assert (done.returncode, list(runs.folder.glob("sweep/*"))) == (1, [])
    assert "set hydra.sweeper.direction=maximize" in done.stderr
    notes = f"hydra.sweep.dir={runs.folder / 'notes'}"
    done = _sweep(runs, *search, "hydra.sweeper.direction=maximize", notes)
    assert done.returncode == 0, done.stderr
    best = max(Run(runs.folder / f"sweep/{n}").summary["validation"]["accuracy"] for n in range(3))
    results = yaml.safe_load((runs.folder / "notes/optimization_results.yaml").read_text())
    assert results["best_value"] == best
    assert f"with a validation accuracy of {best:.1%}" in done.stdout

    shutil.rmtree(runs.folder / "sweep/2")  # as if it had been stopped there
    done = _sweep(runs, *search, "hydra.sweeper.direction=maximize", notes)
    assert done.stdout.count("has already finished") == 2
    assert yaml.safe_load((runs.folder / "notes/optimization_results.yaml").read_text()) == results


def test_an_experiment_that_is_not_found_mentions_the_config_dir():
    with pytest.raises(UserError, match=r"experiment/mine.*--config-dir"):
        compose(["+experiment=mine"])


def _close_output():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


def test_training_outlives_the_reader_of_its_output(runs):
    assert runs.launch("run", prepare=_close_output) == [0]
    assert Run(runs.folder / "run").summary["status"] == "finished"

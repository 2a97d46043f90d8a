"""A run is never lost: real processes, real signals, and the same weights to the last bit."""

import json
import os
import resource
import shutil
import signal
from functools import partial
from unittest import mock

import pytest
import torch
import yaml
from support.nets import Net
from support.photos import picture
from support.runs import Run, assert_same_weights

from finetune_app.core.errors import UserError
from finetune_app.core.run_folder import RunFolder
from finetune_app.training import sharded_io
from finetune_app.training.checkpoint import Checkpointer

# Everything that has state: BatchNorm, dropout, augmentation, AdamW, a plateau and a best model.
STATEFUL = (
    *("model._target_=support.nets.Eventful", "+model.batchnorm=true", "+model.dropout=0.3"),
    "thaw.phases=[{thaw:[head],steps:4},{thaw:[layer2,layer3],steps:12,patience:1},"
    "{thaw:[all],freeze:[layer3],steps:6,restore_best:true}]",
    *("thaw.min_delta=10", "checkpoint.every_steps=3"),
)


def _die_while_saving(step):
    """SIGKILL when this rank has written part of the checkpoint of that step."""
    save = Checkpointer._write
    lookup = sharded_io._SavePlanner.lookup_object
    lookups_left = [-1]

    def armed_save(self, slices, record, saved_step):
        lookups_left[0] = 5 if saved_step == step and self._world.is_main else -1
        save(self, slices, record, saved_step)

    def fatal_lookup(self, index):
        lookups_left[0] -= 1
        if lookups_left[0] == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return lookup(self, index)

    Checkpointer._write = armed_save
    sharded_io._SavePlanner.lookup_object = fatal_lookup


@pytest.mark.parametrize(
    "engine",
    ["fsdp1", *(pytest.param(e, marks=pytest.mark.slow) for e in ("single", "ddp", "fsdp2"))],
)
def test_kills_and_signals_anywhere_change_no_bit(runs, two_ranks, engine):
    overrides, ranks = (*STATEFUL, f"engine={engine}"), 1 if engine == "single" else 2
    on = two_ranks if ranks == 2 else None
    whole = runs.train("whole", *overrides, "checkpoint.every_steps=1000", on=on)
    assert [phase["steps"] for phase in whole.summary["phases"]] == [4, 8, 6]
    run, launch = Run(runs.folder / "run"), partial(runs.launch, "run", *overrides, ranks=ranks)

    # In the first step after a thaw, which is step 5.
    assert -signal.SIGKILL in launch(environment={"ACCIDENT": "SIGKILL:5"})
    # In the middle of a phase, at step 8.
    assert -signal.SIGKILL in launch(environment={"ACCIDENT": "SIGKILL:4"})
    assert -signal.SIGKILL in launch(prepare=partial(_die_while_saving, 9))
    assert list((run.path / "checkpoints").glob(".partial-*/*.distcp"))
    # At step 12, with the validation that ends the phase still to come.
    assert launch(environment={"ACCIDENT": "SIGTERM:6"}) == [128 + signal.SIGTERM] * ranks
    advice = "finetune-app resume " if ranks == 1 else "same command with run.dir="
    assert runs.output.count(f"{advice}{run.path}") == 1
    assert (run.summary["status"], run.summary["steps"]) == ("interrupted", 12)
    assert launch(environment={"ACCIDENT": "SIGINT:2"})[-1] == 128 + signal.SIGINT
    runs.train("run", *overrides, on=on)

    assert [event["step"] for event in run.events("resume")] == [4, 6, 6, 12, 14]
    assert_same_weights(run.final_weights(), whole.final_weights())
    assert_same_weights(run.best_weights(), whole.best_weights())
    assert run.summary["validation"] == whole.summary["validation"]
    assert _validations(run) == _validations(whole)
    assert [path.name for path in sorted((run.path / "checkpoints").iterdir())] == [
        "step-000000015",
        "step-000000018",
    ]


def _validations(run):
    history = RunFolder(run.path).history()
    return [(e["step"], e["loss"]) for e in history if e["event"] == "validation"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2"])
def test_resume_is_exact_on_three_ranks_and_with_a_rebuilt_cache(runs, three_ranks, engine):
    overrides = (*STATEFUL, f"engine={engine}", "precision=bf16")
    whole = runs.train("whole", *overrides, on=three_ranks)
    runs.train("run", *overrides, "run.max_steps=7", on=three_ranks)
    shutil.rmtree(runs.folder / "cache")
    run = runs.train("run", *overrides, on=three_ranks)
    assert_same_weights(run.final_weights(), whole.final_weights())
    assert_same_weights(run.best_weights(), whole.best_weights())


def test_resume_on_other_ranks_and_engines(runs, two_ranks, three_ranks):
    common = ("data.batch_size=13", "+optim.eps=0.0001")
    whole = runs.train("whole", *common, on=two_ranks)
    runs.train("run", *common, "run.max_steps=3", on=two_ranks)
    runs.train("run", *common, "run.max_steps=6")
    runs.train("run", *common, "run.max_steps=8", "wrap=root", on=three_ranks)
    runs.train("run", *common, "run.max_steps=10", "engine=fsdp2", on=two_ranks)
    runs.train("run", *common, "run.max_steps=11", "engine=ddp", on=three_ranks)
    run = runs.train("run", *common, "engine=fsdp1", "wrap=blocks", on=two_ranks)
    assert [event["world_size"] for event in run.events("resume")] == [1, 3, 2, 3, 2]
    assert_same_weights(run.final_weights(), whole.final_weights(), 1e-5)
    assert_same_weights(run.stored("optimizer."), whole.stored("optimizer."), 1e-5)


@pytest.mark.parametrize("extra", [[], ["run.max_steps=6"]])
def test_a_finished_run_says_so_and_changes_nothing(runs, capsys, extra):
    run = runs.train("run", *extra, report=True)
    before = run.snapshot()
    runs.train("run", *extra, "data.workers=3")
    assert "already finished" in capsys.readouterr().out
    assert run.snapshot() == before


def test_a_run_can_be_made_longer(runs):
    phases = "thaw.phases=[{{thaw:[head],steps:4}},{{thaw:[all],steps:{}}}{}]".format
    longer = ("thaw.shape=constant", phases(6, ",{freeze:[stem],steps:2}"))
    runs.train("run", "thaw.shape=constant", phases(3, ""))
    run = runs.train("run", *longer)
    assert run.summary["steps"] == 12
    assert_same_weights(run.final_weights(), runs.train("whole", *longer).final_weights())


def test_a_longer_run_that_cannot_start_leaves_the_finished_one_as_it_was(runs):
    run = runs.train("run")
    before, no_memory = run.snapshot(), mock.Mock(side_effect=MemoryError)
    with pytest.raises(UserError, match=r"Out of memory.*train\.accumulate=2"):
        runs.train(
            "run", "thaw.stretch=2", patches=[("finetune_app.run.assemble.Engine", no_memory)]
        )
    assert run.snapshot() == before


def test_a_changed_config_is_refused_with_each_difference(runs):
    run = runs.train("run", "run.max_steps=6")
    before = run.snapshot()
    with pytest.raises(UserError) as raised:
        runs.train("run", "optim.lr=0.5", "seed=3", "thaw.phases.0.steps=5", "wrap=root")
    assert [line.strip() for line in str(raised.value).splitlines()[1:-1]] == [
        "optim.lr: was 0.01, is 0.5",
        "seed: was 0, is 3",
        "thaw.phases.0.steps: was 4, is 5",
    ]
    assert run.snapshot() == before


def test_moved_data_resumes_and_changed_data_is_refused(runs, tmp_path):
    runs.train("run", "run.max_steps=2")
    copy = shutil.copytree(runs.photos, tmp_path / "moved")
    assert runs.train("run", f"data.root={copy}", "run.max_steps=3").summary["steps"] == 3
    picture(99).save(copy / "train/red/0-2-00.png")
    (copy / "train/red/0-2-01.png").rename(copy / "train/blue/new.png")
    with pytest.raises(UserError) as raised:
        runs.train("run", f"data.root={copy}")
    for difference in ("added: train/blue/new", "removed: train/red/0-2-01", "changed: train/red/"):
        assert f"1 image {difference}" in str(raised.value)


def _flip_a_byte(checkpoint):
    path = next(checkpoint.glob("*.distcp"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _edit_the_step(checkpoint):
    path = checkpoint / "state.json"
    path.write_text(path.read_text().replace('"step": 6', '"step": 7'))


@pytest.mark.parametrize(
    "damage",
    [
        _flip_a_byte,
        _edit_the_step,
        lambda checkpoint: (checkpoint / ".metadata").unlink(),
        lambda checkpoint: (checkpoint / "state.json").write_text("{"),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(runs, damage):
    run = runs.train("run", "run.max_steps=6")
    damage(run.checkpoints()[-1])
    runs.train("run")
    assert run.events("resume")[0]["step"] == 4
    assert "step-000000006 is damaged" in run.events("warning")[-1]["message"]
    assert_same_weights(run.final_weights(), runs.train("whole").final_weights())


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(runs):
    run = runs.train("run", "run.max_steps=6")
    for checkpoint in run.checkpoints():
        _flip_a_byte(checkpoint)
    with pytest.raises(UserError, match="Every checkpoint is damaged"):
        runs.train("run")
    assert run.summary["steps"] == 6


def _limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


def test_a_full_disk_leaves_the_last_good_checkpoint(runs):
    whole = runs.train("whole")
    run = runs.train("run", "run.max_steps=4")
    assert runs.launch("run", prepare=_limit_file_size) == [1]
    assert "Cannot write a checkpoint" in runs.output
    assert "Traceback" not in runs.output
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-000000004"]
    assert_same_weights(runs.train("run").final_weights(), whole.final_weights())


def test_two_live_jobs_cannot_share_a_folder(runs):
    [first] = runs.start("run", *STATEFUL, environment={"ACCIDENT": "SIGSTOP:2"})
    try:
        while not (runs.folder / "run/events.jsonl").exists():
            first.join(0.05)
            assert first.is_alive()
        with pytest.raises(UserError, match="Another job is running"):
            runs.train("run", *STATEFUL)
    finally:
        first.kill()
        first.join()
    assert runs.train("run", *STATEFUL).summary["status"] == "finished"


def test_a_folder_with_someone_elses_files_is_not_overwritten(runs):
    (runs.folder / "run").mkdir()
    (runs.folder / "run/config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run folder"):
        runs.train("run")
    assert (runs.folder / "run/config.yaml").read_text() == "mine"


def test_half_an_event_line_is_mended_on_resume(runs):
    run = runs.train("run", "run.max_steps=5")
    with (run.path / "events.jsonl").open("a") as file:
        file.write('{"event": "tra')
    runs.train("run")
    assert [event["number"] for event in run.events()] == list(range(len(run.events())))


def test_a_newer_format_is_refused_and_not_taken_for_damage(runs):
    run = runs.train("run", "run.max_steps=6")
    manifest = run.checkpoints()[-1] / "state.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        runs.train("run")


def test_checkpoints_also_follow_the_clock(runs):
    run = runs.train("run", "checkpoint.every_minutes=1e-9", "run.max_steps=3")
    assert [event["step"] for event in run.events("checkpoint")] == [1, 2, 3]


def test_a_lost_report_is_written_by_the_same_command(runs):
    run = runs.train("run", "run.max_steps=1")
    assert not (run.path / "report.html").exists()
    runs.train("run", "run.max_steps=1", report=True)
    assert "<html" in (run.path / "report.html").read_text("utf-8")


def test_a_finished_run_is_found_before_any_image_is_read(runs):
    runs.train("run")
    runs.train("run", patches=[("finetune_app.data.samples.Source.load", None)])


def test_frozen_weights_are_stored_once_and_the_original_file_is_not_needed(runs):
    torch.save(Net(3).state_dict(), weights := runs.folder / "weights.pth")
    whole = runs.train("whole", f"model.weights={weights}")
    run = runs.train("run", f"model.weights={weights}", "run.max_steps=6")
    stored = {key.split(".")[1] for key in run.stored("") if key.startswith(("model.", "best."))}
    assert stored == {"layer2", "layer3", "fc"}
    weights.unlink()
    runs.train("run", f"model.weights={weights}")
    assert_same_weights(run.final_weights(), whole.final_weights())
    assert_same_weights(run.best_weights(), whole.best_weights())


def test_damaged_starting_weights_are_noticed_and_can_be_built_again(runs):
    run = runs.train("run", "run.max_steps=6")
    with (run.path / "start/model.safetensors").open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"\x01" * 8)
    with pytest.raises(UserError, match=r"start/ folder.*delete it"):
        runs.train("run")
    shutil.rmtree(run.path / "start")
    assert_same_weights(runs.train("run").final_weights(), runs.train("whole").final_weights())


def test_the_request_is_stored_as_typed_and_the_plan_as_resolved(runs):
    run = runs.train("run", "optim.lr=auto", "run.max_steps=2")
    request, plan = (
        yaml.safe_load((run.path / name).read_text()) for name in ("request.yaml", "config.yaml")
    )
    assert (request["optim"]["lr"], request["train"]["select"]) == ("auto", "auto")
    assert (plan["optim"]["lr"], plan["train"]["select"]) == (1e-4, "accuracy")
    with pytest.raises(UserError, match=r"train\.select: was auto, is loss"):
        runs.train("run", "optim.lr=auto", "train.select=loss")
    # To type what the run chose is no change.
    assert runs.train("run", "optim.lr=0.0001", "run.max_steps=3").summary["steps"] == 3


def test_a_model_is_never_replaced_by_a_new_start(runs):
    run = runs.train("run", "run.max_steps=4")
    shutil.rmtree(run.path / "checkpoints")
    (run.path / "summary.json").unlink()  # as after a kill
    before = run.snapshot()
    for extra in ([], ["seed=1"]):
        with pytest.raises(UserError, match="would replace its model"):
            runs.train("run", *extra)
    assert run.snapshot() == before

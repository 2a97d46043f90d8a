"""Runs that measure and decide: what they store, replay and write down."""

import json
import os
import re
import signal
import time
from dataclasses import dataclass, field
from functools import partial
from math import nan
from unittest import mock

import pytest
import yaml
from finetune_app.run.candidate import Candidate
from finetune_app.run.race import Race
from support.runs import Run, assert_same_weights

from finetune_app.cli.composing import compose
from finetune_app.config import PhaseConfig, ThawConfig
from finetune_app.models.modes import body_uses_batch_statistics
from finetune_app.models.stages import Stage
from finetune_app.run.prepare import new_backbone, open_labelled_source
from finetune_app.runtime.budget import Budget
from finetune_app.runtime.errors import UserError
from finetune_app.runtime.run_folder import RunFolder
from finetune_app.runtime.world import World
from finetune_app.thaw.auto import AutoPlanner
from finetune_app.thaw.fit_to_time import BudgetPlanner
from finetune_app.thaw.progress import Progress
from finetune_app.thaw.schedule import Schedule
from finetune_app.training.trainer import Trainer
from finetune_app.training.trials import Trials

NAMES = ["stem", "layer1", "layer2", "layer3", "layer4", "head"]
STAGES = [Stage(name, (name,), {f"{name}.weight": 1}) for name in NAMES]
HEAD = PhaseConfig(thaw=["head"], epochs=1, solve="auto")
OPTIM = {"_target_": "torch.optim.SGD", "lr": 0.1}
TIMM = "model._target_=null", "model.pretrained=false"
TRIALS = "finetune_app.training.trials.Trials"


@dataclass
class Machine:
    """A step takes a second for each stage that it trains, and only training takes time."""

    seconds: float
    progress: Progress = field(default_factory=Progress)
    highest_safe_scale: float = 1
    optim: dict = field(default_factory=OPTIM.copy)

    def seconds_left(self):
        return self.seconds

    def seconds_for(self, schedule):
        ahead = list(zip(schedule.phases, schedule.spans(), strict=True))[
            len(self.progress.phases) :
        ]
        return 5 + sum(len(span) * len(phase.groups) for phase, span in ahead)

    def loss_after(self, schedule):
        return 1 if schedule.phases[-1].config.lr_scale <= self.highest_safe_scale else nan

    def follow(self, planner, phases, losses=()):
        """The phases that the planner leads to, given the loss after each."""
        schedule = Schedule(ThawConfig(), phases, self.optim, STAGES, ["head.weight"], 50)
        progress, losses = self.progress, iter(losses)
        while True:
            begun = len(progress.phases)
            for decision in planner.decide(schedule, progress):
                if decision.phases is not None:
                    schedule = schedule.revised(begun, decision.phases)
            if begun == len(schedule.phases):
                return schedule.phase_configs
            self.seconds -= self.seconds_for(schedule.revised(begun + 1, [])) - 5
            record = schedule.open_record(schedule.phases[begun], progress.step)
            record.steps, record.loss = len(schedule.spans()[begun]), next(losses, 0.1)
            progress.phases.append(record)
            progress.step += record.steps


def _auto(machine, losses, budget=True, batch_statistics=False):
    minutes = machine.seconds / 60 if budget else None
    planner = AutoPlanner(machine, minutes, lambda r: -round(r.loss, 2), batch_statistics)
    return machine.follow(planner, [HEAD], losses)


@pytest.mark.parametrize("seconds", [60, 300, 1000, 5000, 40_000])
def test_auto_uses_its_budget_and_no_more(seconds):
    _auto(machine := Machine(seconds), [1, 0.9, 0.8])
    assert 0 <= machine.seconds <= 0.1 * seconds + 15


def test_auto_goes_deeper_only_where_thawing_gained_much():
    after = {loss: _auto(Machine(2000), [1, loss])[2].thaw for loss in (0.5, 0.95)}
    assert after == {0.5: ["all"], 0.95: ["top:50%"]}


@pytest.mark.parametrize(("optimizer", "body_rate"), [("AdamW", 0.8), ("SGD", 0.1)])
def test_batch_statistics_raise_adams_rate_for_the_body_and_spare_the_first_layers(
    optimizer, body_rate
):
    optim = {"_target_": f"torch.optim.{optimizer}", "lr": 0.1}
    phases = _auto(Machine(5000, optim=optim), [1, 0.5, 0.4], batch_statistics=True)
    resolved = Schedule(ThawConfig(), phases, optim, STAGES, ["head.weight"], 50).phases
    rates = {group.stage: group.peak_lr for group in resolved[2].groups}
    assert rates == pytest.approx({"head": 0.05} | dict.fromkeys(NAMES[2:5], body_rate / 2))
    assert not any("stem.weight" in phase.trainable for phase in resolved)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.name=test_resnet"], True),
        (["model.name=test_vit"], False),
        (["model.name=test_convnext"], False),
    ],
)
def test_which_bodies_use_batch_statistics(runs, overrides, expected):
    config = runs.config("run", *TIMM, "data.image_size=32", *overrides)
    backbone, update = new_backbone(config, "ab"), config.train.update_batchnorm
    assert body_uses_batch_statistics(backbone.layout.stages, backbone.probe, update) == expected


def test_auto_backs_off_after_a_phase_that_did_harm():
    _, first, second, *_ = _auto(Machine(800), [1, 2])
    assert (second.thaw, second.restore_best) == (first.thaw, True)
    assert second.lr_scale < first.lr_scale


@pytest.mark.parametrize("safe", [1 / 3, 1, 3])
def test_auto_takes_the_highest_rate_that_its_trial_survives(safe):
    assert _auto(Machine(5000, highest_safe_scale=safe), [1])[1].lr_scale == safe


def test_without_a_budget_auto_stops_when_the_gain_does():
    assert len(_auto(Machine(float("inf")), [1, 0.5, 0.4, 0.399, 0.1], budget=False)) == 4


def test_a_fixed_schedule_shrinks_evenly_or_is_refused():
    phases = [HEAD, PhaseConfig(thaw=["layer4"], epochs=2), PhaseConfig(thaw=["all"], steps=200)]

    def lengths(seconds):
        machine = Machine(seconds)
        return [p.steps for p in machine.follow(BudgetPlanner(machine, seconds / 60), phases)[1:]]

    assert lengths(2000) == [None, 200]
    assert lengths(706) == [50, 100]
    with pytest.raises(UserError, match=r"run\.minutes=0\.1 is too short.*=0\.3 would do"):
        lengths(6)


def _auto_overrides(*extra):
    auto = "thaw.phases=[{thaw:[head],solve:auto,steps:1}]"
    model = ("+model.batchnorm=true", "+model.dropout=0.1")
    return "thaw=auto", auto, *model, "train.validate_every_epochs=10", *extra


def _die_in_the_first_thaw():
    take_step = Trainer._step

    def fatal_step(trainer, *arguments):
        if trainer.progress.step == 10:
            os.kill(os.getpid(), signal.SIGKILL)
        return take_step(trainer, *arguments)

    Trainer._step = fatal_step


def _decisions(run):
    return [e["message"] for e in RunFolder(run.path).history() if e["event"] == "decision"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_search_keeps_its_decisions_and_its_config_repeats_it(runs, two_ranks, ranks):
    overrides, on = _auto_overrides("run.max_steps=75"), two_ranks if ranks == 2 else None
    run = Run(runs.folder / "run")
    killed = runs.launch("run", *overrides, ranks=ranks, prepare=_die_in_the_first_thaw)
    assert -signal.SIGKILL in killed
    stored, shown = json.loads((run.path / "decisions.json").read_text()), _decisions(run)
    assert len(shown) >= 2

    runs.train("run", *overrides, on=on, patches=[(f"{TRIALS}.loss_after", None)])
    now = json.loads((run.path / "decisions.json").read_text())
    assert stored["decisions"].items() <= now["decisions"].items()
    assert _decisions(run)[: len(shown)] == shown

    again = ["--config-dir", str(run.path), "--config-name", "schedule"]
    assert runs.launch("again", *again, ranks=ranks, bare=True) == [0] * ranks
    repeated = Run(runs.folder / "again")
    assert not repeated.events("decision")
    assert_same_weights(repeated.final_weights(), run.final_weights())
    assert_same_weights(repeated.best_weights(), run.best_weights())


def _note_estimates(folder):
    seconds_for = Trials.seconds_for

    def noting(trials, schedule):
        seconds = seconds_for(trials, schedule)
        with (folder / f"estimates-{os.environ['RANK']}").open("a") as file:
            print(seconds, file=file)
        return seconds

    Trials.seconds_for = noting


def test_all_ranks_plan_from_the_same_estimates(runs):
    """Each decides for itself, so a difference would give them phases of different lengths."""
    noting = partial(_note_estimates, runs.folder)
    assert runs.launch("run", "run.minutes=10", ranks=2, prepare=noting) == [0, 0]
    first, second = (path.read_text() for path in runs.folder.glob("estimates-*"))
    assert first == second


def test_a_race_drops_what_cannot_be_had_and_is_not_run_twice(runs):
    race = (
        *("model=auto", "model._target_=null", "model.pretrained=false", "data.image_size=null"),
        *("search.models=[no_such_net,test_resnet]", "search.image_sizes=[16,32]"),
        "thaw.phases=[{thaw:[head],steps:3}]",
    )
    run = runs.train("run", *race, "run.max_steps=1")
    [decision] = run.events("decision")
    assert sorted(row["image_size"] for row in decision["evidence"]) == [16, 32]
    assert "Dropped the candidate no_such_net" in run.events("warning")[0]["message"]
    size = yaml.safe_load((run.path / "config.yaml").read_text())["data"]["image_size"]
    assert decision["choice"] == f"test_resnet at {size} px"
    runs.train("run", *race, patches=[("finetune_app.run.train.Race", None)])
    assert run.summary["steps"] == 3


@pytest.mark.parametrize(("size", "raced"), [("null", [32, 48]), ("64", [64])])
def test_a_race_rounds_listed_sizes_to_whole_patches_and_keeps_a_given_one(runs, size, raced):
    sizes = "search.image_sizes=[30,44]", f"data.image_size={size}"
    config = runs.config("run", "model=auto", *TIMM, "search.models=[test_vit]", *sizes)
    with mock.patch.object(Race, "_sizes", return_value=[30, 44] if size == "null" else []):
        source = open_labelled_source(config, World())
        [decision] = (
            race := Race(config, source, Budget(None, time.time()), "fp32", World())
        ).run()
    assert sorted(row["image_size"] for row in decision.evidence) == raced
    assert race.values["data.image_size"] in raced


def test_time_counts_over_resumes_and_more_minutes_go_on(runs):
    endless = ("thaw.phases=[{thaw:[all],steps:30}]", "thaw.shape=constant")
    run = runs.train("run", *endless, "run.minutes=100", "run.max_steps=2")
    # As if that launch had taken two hours.
    events = run.events()
    events[-1]["time"] += 7200
    (run.path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    runs.train("run", *endless, "run.minutes=100")
    assert (run.summary["steps"], run.summary["out_of_time"]) == (2, True)
    runs.train("run", *endless, "run.minutes=200")
    assert_same_weights(run.final_weights(), runs.train("whole", *endless).final_weights())


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2", "ddp"])
def test_a_directly_fitted_head_is_the_same_on_every_engine(runs, two_ranks, engine):
    phases = "thaw.phases=[{thaw:[head],solve:true,steps:1}]"
    alone = runs.train("alone", phases)
    run = runs.train("run", phases, f"engine={engine}", on=two_ranks)
    assert_same_weights(run.best_weights(), alone.best_weights(), 0.02)
    assert run.summary["validation"]["accuracy"] > 0.6


def test_the_experiment_leaves_the_model_and_the_size_to_the_user_too():
    auto = ["+experiment=auto", "data.root=."]
    assert compose(auto).needs_search
    assert not compose([*auto, "model=resnet50", "data.image_size=96"]).needs_search


@pytest.mark.parametrize("cached", ["true", "false"])
def test_a_fitted_head_a_budget_and_the_review_work_in_bf16(runs, cached):
    """On a CPU the training split is then cached in bf16, and the others are scored in fp32."""
    phases = "thaw.phases=[{thaw:[head],solve:true,steps:1},{thaw:[layer3],steps:4}]"
    common = phases, "run.minutes=100", f"cache.trunk={cached}"
    run = runs.train("run", *common, "precision=bf16", report=True)
    exact = runs.train("exact", *common)
    first, expected = (one.events("validation")[0]["loss"] for one in (run, exact))
    assert first == pytest.approx(expected, abs=0.05)
    assert json.loads((run.path / "review.json").read_text())["notes"] == []


@dataclass
class Runner:
    """A candidate whose measurements are given."""

    model: object
    size: int
    loss: float
    pass_seconds: float
    uses_batch_statistics: bool
    decode_seconds: float

    @property
    def name(self):
        return self.model.name

    def evidence(self):
        return {}


@pytest.mark.parametrize(
    ("minutes", "dear_loss", "side", "winner"),
    [
        (1, 0.3, 200, "cheap at 56 px"),  # only that leaves time to fine-tune
        (4, 0.55, 200, "cheap at 112 px"),  # a small lead does not pay for fewer steps
        (4, 0.3, 200, "dear at 112 px"),
        (4, 0.3, 28, "cheap at 112 px"),  # on tiny images it takes a larger lead
        (4, 0.2, 28, "dear at 112 px"),
        (60, 0.55, 200, "dear at 112 px"),
    ],
)
def test_the_race_weighs_a_frozen_lead_against_the_time_to_fine_tune(
    runs, minutes, dear_loss, side, winner
):
    measured = {
        "cheap": {56: (0.8, 7), 112: (0.65, 22)},
        "dear": {56: (0.9, 20), 112: (dear_loss, 60)},
    }
    assert _winner(runs, measured, minutes, side) == winner


def test_a_slow_timing_does_not_rule_out_the_smaller_size(runs):
    measured = {"cheap": {56: (0.7, 25), 112: (0.65, 22)}, "dear": {112: (0.9, 60)}}
    assert _winner(runs, measured, minutes=1.2, side=200) == "cheap at 56 px"


@pytest.mark.parametrize("decoding", [0, 10, 300])
def test_the_budget_that_a_race_advises_covers_a_whole_run(runs, decoding):
    measured = {
        "cheap": {56: (0.8, 7), 112: (0.65, 22)},
        "dear": {56: (0.2, 20), 112: (0.01, 60)},
    }
    with pytest.raises(UserError, match="too short") as refusal:
        _winner(runs, measured, 0.1, 200, decoding)
    minutes = float(re.search(r"=([\d.]+) would do", str(refusal.value))[1])
    name, _, size, _ = _winner(runs, measured, minutes, 200, decoding).split()
    report = Budget(minutes, 0, startup_seconds=7).report_seconds
    assert decoding + measured[name][int(size)][1] + report < 60 * minutes


def test_a_race_leaves_time_to_decode_or_refuses_before_it(runs):
    measured = {"cheap": {56: (0.8, 7), 112: (0.65, 22)}, "dear": {56: (1, 30), 112: (0.1, 100)}}
    assert _winner(runs, measured, 10, 200) == "dear at 112 px"
    assert _winner(runs, measured, 10, 200, decoding=520) == "cheap at 112 px"
    with pytest.raises(UserError, match="too short"):
        _winner(runs, measured, 10, 200, decoding=600)


def test_images_that_a_run_has_cached_cost_a_candidate_no_decoding(runs):
    def decode_seconds(size):
        config = runs.config("run", cache)
        source = open_labelled_source(config, World())
        sample = source.spread_sample(64)
        return Candidate(config.model, size, config, source, sample, "fp32", World()).decode_seconds

    cache = f"cache.dir={runs.folder / 'own-cache'}"
    assert decode_seconds(16) > 0
    runs.train("run", cache, "data.image_size=16", "run.max_steps=1")
    assert decode_seconds(16) == 0
    assert decode_seconds(24) > 0


def _winner(runs, measured, minutes, side, decoding=0):
    config = runs.config(
        "run",
        *("model=auto", "model._target_=null", "data.image_size=null"),
        *("search.models=[cheap,dear]", "search.image_sizes=[56,112]"),
    )

    def candidate(model, size, *_):
        return Runner(model, size, *measured[model.name][size], model.name == "cheap", decoding)

    with (
        mock.patch("finetune_app.run.race.Candidate", candidate),
        mock.patch("finetune_app.run.race.download_weights"),
        mock.patch("finetune_app.run.race.patch_side", return_value=1),
        mock.patch("finetune_app.run.race._usual_side", return_value=side),
        mock.patch.object(Race, "_sizes", return_value=[56, 112]),
    ):
        source = open_labelled_source(config, World())
        budget = Budget(minutes, time.time(), startup_seconds=7)
        [decision] = Race(config, source, budget, "fp32", World()).run()
    return decision.choice

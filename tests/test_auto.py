"""Runs that measure and decide: what they store, replay and write down."""

import json
import os
import signal
import time
from dataclasses import dataclass, field, replace
from functools import partial
from math import nan

import pytest
from support.runs import Run, assert_same_weights

from finetune_app.auto.planner import AutoPlanner, BudgetPlanner
from finetune_app.auto.trials import Trials
from finetune_app.cli.compose import compose
from finetune_app.core.config import PhaseConfig, ThawConfig
from finetune_app.core.deadline import Deadline
from finetune_app.core.errors import UserError
from finetune_app.core.run_folder import RunFolder
from finetune_app.models.build import new_backbone
from finetune_app.models.probe import body_uses_batch_statistics
from finetune_app.models.stages import Stage
from finetune_app.training.schedule import Progress, Schedule
from finetune_app.training.trainer import Trainer

NAMES = ["stem", "layer1", "layer2", "layer3", "layer4", "head"]
STAGES = [Stage(name, (name,), {f"{name}.weight": 1}) for name in NAMES]
HEAD = PhaseConfig(thaw=["head"], epochs=1, solve="auto")
OPTIM = {"_target_": "torch.optim.SGD", "lr": 0.1}
TIMM = "model._target_=null", "model.pretrained=false"
TRIALS = "finetune_app.auto.trials.Trials"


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
        begun = len(self.progress.phases)
        ahead = zip(schedule.phases[begun:], schedule.spans()[begun:], strict=True)
        return 5 + sum(len(span) * len(phase.groups) for phase, span in ahead)

    def loss_after(self, schedule):
        return 1 if schedule.phases[-1].config.lr_scale <= self.highest_safe_scale else nan

    def follow(self, planner, phases, losses=()):
        """The phases that the planner leads to, given the loss after each."""
        schedule = Schedule(ThawConfig(), phases, self.optim, STAGES, ["head.weight"], 50)
        progress = self.progress
        losses = iter(losses)
        while True:
            begun = len(progress.phases)
            for decision in planner.decide(schedule, progress):
                if decision.phases is not None:
                    schedule = schedule.revised(begun, decision.phases)
            if begun == len(schedule.phases):
                return schedule.phase_configs
            self.seconds -= self.seconds_for(schedule.revised(begun + 1, [])) - 5
            record = schedule.open_record(schedule.phases[begun], progress.step)
            record.steps = len(schedule.spans()[begun])
            record.loss = next(losses, 0.1)
            progress.phases.append(record)
            progress.step += record.steps


def _auto(machine, losses, budget=True, batch_statistics=False):
    minutes = machine.seconds / 60 if budget else None
    planner = AutoPlanner(machine, minutes, lambda r: -round(r.loss, 2), batch_statistics)
    return machine.follow(planner, [HEAD], losses)


@pytest.mark.parametrize("seconds", [60, 300, 1000, 5000, 40_000])
def test_auto_uses_its_budget_and_no_more(seconds):
    machine = Machine(seconds)
    _auto(machine, [1, 0.9, 0.8, 0.7, 0.6])
    assert 0 <= machine.seconds <= 0.1 * seconds + 15


def test_auto_gives_back_the_time_that_a_long_phase_shows_to_be_useless():
    machine = Machine(10**6)
    phases = _auto(machine, [1, 0.5, 0.5, 0.5, 0.5, 0.5])
    assert [phase.steps > 1000 for phase in phases[1:]] == [False, False, True]
    assert machine.seconds > 0.9 * 10**6


def test_a_dip_in_the_first_thaw_lowers_neither_the_depth_nor_the_rate():
    _, _, second, *_ = _auto(Machine(5000), [1, 1.2])
    assert (second.thaw, second.lr_scale, second.restore_best) == (["all"], 1, False)


@pytest.mark.parametrize(("seconds", "phases_left"), [(6.5, 1), (100, 2)])
def test_the_guessed_thaws_are_dropped_before_the_head_if_none_will_fit(seconds, phases_left):
    phases = [HEAD, PhaseConfig(thaw=["all"], epochs=1)]
    schedule = Schedule(ThawConfig(), phases, OPTIM, STAGES, ["head.weight"], 50)
    planner = AutoPlanner(Machine(seconds), seconds / 60, lambda record: 0)
    for decision in planner.decide(schedule, Progress()):
        schedule = schedule.revised(0, decision.phases)
    assert len(schedule.phases) == phases_left


def test_auto_goes_deeper_only_where_thawing_gained_much():
    after = {loss: _auto(Machine(2000), [1, loss])[2].thaw for loss in (0.5, 0.95)}
    assert after == {0.5: ["all"], 0.95: ["top:50%"]}


@pytest.mark.parametrize(("optimizer", "body_rate"), [("AdamW", 0.4), ("SGD", 0.1)])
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
    backbone = new_backbone(config, "ab")
    update = config.train.update_batchnorm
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


def test_a_folds_deadline_shares_the_rates_and_not_the_reserve():
    deadline = Deadline(10, time.time())
    fold = replace(deadline)
    fold.reserve = 60
    fold.rates.read = 0.5
    assert (deadline.reserve, deadline.rates.read) == (0, 0.5)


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
    overrides = _auto_overrides("run.max_steps=75")
    on = two_ranks if ranks == 2 else None
    run = Run(runs.folder / "run")
    killed = runs.launch("run", *overrides, ranks=ranks, prepare=_die_in_the_first_thaw)
    assert -signal.SIGKILL in killed
    stored = json.loads((run.path / "decisions.json").read_text())
    shown = _decisions(run)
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


@pytest.mark.parametrize("engine", ["single", "fsdp1", "fsdp2", "ddp"])
def test_a_thaw_starts_from_the_fitted_head_scaled_down(runs, two_ranks, engine):
    head = "{thaw:[head],solve:true,steps:1}"
    on = None if engine == "single" else two_ranks
    common = f"engine={engine}", "optim.lr=1e-12"
    fitted = runs.train("fitted", f"thaw.phases=[{head}]", *common, on=on).final_weights()
    phases = f"thaw.phases=[{head},{{thaw:[layer3],steps:1}},{{thaw:[layer2],steps:1}}]"
    thawed = runs.train("thawed", phases, *common, on=on).final_weights()
    scale = 0.25 / fitted["fc.weight"].square().sum(1).mean().sqrt()
    assert scale < 0.5
    for name in ("fc.weight", "fc.bias"):
        assert thawed[name].numpy() == pytest.approx((fitted[name] * scale).numpy(), abs=1e-5)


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


def test_a_budget_takes_a_head_of_any_form(runs):
    run = runs.train("run", "model._target_=support.nets.WithPrototypes", "run.minutes=10")
    assert not run.summary["out_of_time"]

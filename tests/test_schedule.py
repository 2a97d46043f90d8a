"""Phases, triggers and rates, which need no model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.runs import assert_same_weights

from finetune_app.core.config import PhaseConfig, ThawConfig
from finetune_app.core.errors import UserError
from finetune_app.models.stages import Stage
from finetune_app.training.phases import phase_configs, select_parameters
from finetune_app.training.planner import ending_early
from finetune_app.training.schedule import Progress, Schedule

MODULES = {"stem": "conv1", **{f"layer{n}": f"layer{n}" for n in range(1, 5)}, "head": "fc"}
STAGES = [
    Stage(name, (module,), {f"{module}.weight": 10, f"{module}.bias": 1})
    for name, module in MODULES.items()
]
HEAD = ["fc.weight", "fc.bias"]
OPTIM = {"_target_": "torch.optim.SGD", "lr": 0.1}


def _schedule(*phases, **options):
    config = ThawConfig([PhaseConfig(**phase) for phase in phases], **options)
    return Schedule(config, phase_configs(config, STAGES), OPTIM, STAGES, HEAD, 10, 1.0)


def _walk(schedule, losses=()):
    """Each phase's length and each step's rates, given the validation losses in turn."""
    progress = Progress()
    rates = []
    losses = iter(losses)
    for phase in schedule.phases:
        record = schedule.open_record(phase, progress.step)
        progress.phases.append(record)
        while not schedule.phase_is_over(progress):
            stages = [group.stage for group in phase.groups]
            rates.append(dict(zip(stages, schedule.rates(progress), strict=True)))
            progress.step += 1
            record.steps += 1
            if schedule.validation_is_due(progress):
                schedule.observe(record, -next(losses, -progress.step))
    assert schedule.steps_left(progress) == 0
    return [record.steps for record in progress.phases], rates


@pytest.mark.parametrize(
    ("selector", "modules"),
    [
        ("stem", ["conv1"]),
        ("top:25%", ["layer4"]),
        ("top:30%", ["layer3", "layer4"]),
        ("bottom:50%", ["layer1", "layer2"]),
        ("layer[13]", ["layer1", "layer3"]),
        ("all", list(MODULES.values())),
    ],
)
def test_selectors(selector, modules):
    expected = {f"{module}.{leaf}" for module in modules for leaf in ("weight", "bias")}
    assert select_parameters([selector], STAGES) == expected


def test_phases_end_by_steps_epochs_deadline_or_plateau():
    schedule = _schedule(
        {"thaw": ["head"], "steps": 3},
        {"epochs": 1.5},
        {"epochs": 1, "min_steps": 12},
        {"until_epoch": 4},
        {"epochs": 9, "patience": 2},
        {"epochs": 2, "patience": 2},
    )
    before_plateau = [9] * 5
    lengths, _ = _walk(schedule, [*before_plateau, 5, 6, 4, 4, 4.5])
    assert lengths == [3, 15, 12, 10, 50, 20]


def test_min_steps_add_no_validations_unless_they_count_for_patience():
    long = {"thaw": ["head"], "epochs": 8, "min_steps": 400}
    schedule = _schedule(long, long | {"patience": 2})
    assert [schedule.steps_between_validations(phase) for phase in schedule.phases] == [50, 10]


@pytest.mark.parametrize("shape", ["cosine", "one_cycle"])
def test_a_shape_survives_a_thaw_and_follows_torchs_own(shape):
    schedule = _schedule(
        {"thaw": ["head"], "steps": 400}, {"thaw": ["all"], "steps": 600}, shape=shape
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedulers = torch.optim.lr_scheduler
    reference = schedulers.CosineAnnealingLR(optimizer, 1000)
    if shape == "one_cycle":
        reference = schedulers.OneCycleLR(optimizer, 0.1, 1000, cycle_momentum=False)
    for rates in _walk(schedule)[1]:
        assert rates["head"] == pytest.approx(optimizer.param_groups[0]["lr"], abs=5e-4)
        optimizer.step()
        reference.step()


def test_each_thawed_group_has_its_own_rate_and_warm_up():
    phases = {"thaw": ["head"], "steps": 4}, {"thaw": ["stem"], "steps": 4, "lr": 0.8}
    _, rates = _walk(_schedule(*phases, warmup_steps=2, depth_decay=0.25))
    assert [step["head"] for step in rates] == [0.05] + [0.1] * 7
    assert [step.get("stem") for step in rates] == [None] * 4 + [0.1, 0.2, 0.2, 0.2]


@pytest.mark.parametrize(
    ("polish", "expected"),
    [
        ({}, {"head": 1e-6, "layer4": 1e-6}),
        ({"thaw": ["head"]}, {"head": 1e-6, "layer4": 0.5}),
        ({"freeze": ["head"]}, {"layer4": 1e-6}),
        ({"thaw": ["head", "layer3"]}, {"head": 0.5, "layer4": 0.5, "layer3": 1e-6}),
    ],
)
def test_a_rate_counts_even_where_its_phase_thaws_nothing_new(polish, expected):
    first = {"thaw": ["head", "layer4"], "steps": 1, "lr": 0.5}
    _, rates = _walk(_schedule(first, {"steps": 1, "lr": 1e-6, **polish}, {"steps": 1}))
    assert rates[1:] == [expected] * 2


@given(st.lists(st.tuples(st.sets(st.sampled_from(list(MODULES))), st.booleans()), max_size=6))
def test_a_stage_is_trainable_from_its_last_thaw_to_its_next_freeze(changes):
    phases = [{"freeze" if off else "thaw": list(names), "steps": 1} for names, off in changes]
    phases = [{"thaw": ["head"], "steps": 1}, *phases]
    expected = []
    live = set()
    for phase in phases:
        live = (live | set(phase.get("thaw", ()))) - set(phase.get("freeze", ()))
        expected.append(live)
    if not all(expected):
        with pytest.raises(UserError, match="nothing is trainable"):
            _walk(_schedule(*phases))
    else:
        assert [{g.stage for g in phase.groups} for phase in _schedule(*phases).phases] == expected


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (1.5, None),
        (1.75, "Validation loss fell by 12%, and the last phase needs 15% (thaw.least_gain), so"),
        (1.701, "fell by 14%, and the last phase needs 15%"),
        (2.5, "rose by 25%, and the last phase needs a fall of 15%"),
        (float("nan"), "is not finite, and the last phase needs a fall of 15%"),
    ],
)
def test_a_skipped_last_phase_says_how_the_loss_changed(loss, reason):
    schedule = _schedule(
        {"thaw": ["head"], "steps": 1},
        {"thaw": ["layer4"], "steps": 1},
        {"thaw": ["all"], "steps": 1, "optional": True},
        least_gain=0.15,
    )
    records = [schedule.open_record(phase, phase.index) for phase in schedule.phases[:2]]
    records[0].loss = 2.0
    records[1].loss = loss
    decision = ending_early(schedule, Progress(step=2, phases=records))
    if reason is None:
        assert decision is None
    else:
        assert reason in decision.reason


def test_unreachable_phases_and_idle_parameters_are_reported():
    schedule = _schedule(
        {"thaw": ["head"], "steps": 30},
        {"thaw": ["top:50%", "layer2.bias"], "until_epoch": 2, "name": "late"},
    )
    assert schedule.warnings(max_steps=30) == [
        "Phase 'late' is never reached: run.max_steps=30.",
        "Phase 'late' may start past its last epoch; it gets one.",
    ]
    assert schedule.never_thawed() == ["stem", "layer1", "layer2 (part)"]


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ({"thaw": ["haed"], "steps": 1}, "'haed' matches no.*Nearest: head"),
        ({"thaw": ["head"]}, "exactly one of steps, epochs"),
        ({"thaw": ["head"], "steps": 1, "epochs": 1}, "exactly one of steps, epochs"),
        ({"thaw": ["all"], "steps": 1, "solve": "true"}, "all else frozen"),
        ({"thaw": ["top:0%"], "steps": 1}, "share above 0%"),
        ({"thaw": ["head"], "steps": 1, "optim": {"lr": 1}}, "needs both a _target_"),
    ],
)
def test_a_faulty_phase_is_named(phase, message):
    with pytest.raises(UserError, match=f"Thaw phase 0: .*{message}"):
        _walk(_schedule(phase))


FTS_FILE = """
0:
  params: [{p}fc.weight, {p}fc.bias]
  max_transition_epoch: 2
1:
  params:
  - {p}layer(3|4).*
  lr: 1e-3
  max_transition_epoch: 5
2:
  params: [{p}layer2.w]
  max_transition_epoch: -1
"""


@pytest.mark.parametrize("prefix", ["", "model.", r"^net\.backbone\."])
def test_a_finetuning_scheduler_file_is_used_as_it_is(tmp_path, prefix):
    (tmp_path / "fts.yaml").write_text(FTS_FILE.format(p=prefix), "utf-8-sig", newline="\r\n")
    schedule = _schedule(file=str(tmp_path / "fts.yaml"))
    lengths, rates = _walk(schedule, [5, 4, 3, 2, 1, 1, 1, 1, 1])
    assert lengths == [20, 30, 40]
    assert rates[-1] == {"head": 0.1, "layer4": 1e-3, "layer3": 1e-3, "layer2": 1e-5}
    assert "layer2.bias" not in schedule.phases[-1].trainable


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0: {params: [fc.bias], new_lr_scheduler: {}}", "uses new_lr_scheduler"),
        ("1: {params: [fc.bias]}", "phase numbers"),
        ("0: {params: [model.fc.bias, model.layr4.bias]}", "Nearest: model.layer4.bias"),
        ("0: {params: ['fc.(']}", "unterminated"),
        ("0: {params: [fc.bias], lr: fast}", "'fast'"),
        ("0: {params: [fc.bias], lr: }", "lr in phase 0 has no value"),
    ],
)
def test_a_faulty_finetuning_scheduler_file_is_explained(tmp_path, text, message):
    (tmp_path / "fts.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        _schedule(file=str(tmp_path / "fts.yaml"))


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2", "ddp"])
def test_a_phase_can_go_back_to_the_best_weights(runs, two_ranks, engine):
    phases = (
        "thaw.phases=[{thaw:[all],steps:8},{steps:4,lr_scale:1000},"
        "{steps:1,lr_scale:0,restore_best:true}]"
    )
    sharding = "full" if engine == "ddp" else "grad_op"
    run = runs.train("run", phases, f"engine={engine}", f"engine.sharding={sharding}", on=two_ranks)
    losses = {event["step"]: event["loss"] for event in run.events("validation")}
    assert losses[13] == losses[run.summary["validation"]["step"]] != losses[12]
    assert_same_weights(run.final_weights(), run.best_weights())

"""The GPU path: on the stand-in device everywhere, and on up to two GPUs where there are any.

The usual runs are the parts of benchmarks/device_check.py. These are the rarer cases.
"""

from unittest import mock

import pytest
import torch
from support.devices import GPU, STAND_IN, DeviceRanks, why_missing
from support.ranks import RankFailure
from support.reference import reference_weights
from support.runs import Run, assert_same_weights, do_nothing, prepared, train_here
from support.stand_in import timeline
from torch.optim.optimizer import register_optimizer_step_post_hook

from finetune_app.core import hardware
from finetune_app.core.errors import Interrupted
from finetune_app.training.trunk_plan import CutFinder, TrunkPlanner, gpu_cache_bytes

EVENTFUL = "model._target_=support.nets.Eventful"
BATCHNORM = "+model.batchnorm=true"
CACHED = ("augment.views=1", "cache.trunk=true")
UNCACHED = "cache.trunk=false"
NO_REPORT = [("finetune_app.report.page.write_report", do_nothing)]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", params=[STAND_IN, GPU])
def devices(request, tmp_path_factory):
    if reason := why_missing(request.param):
        pytest.skip(reason)
    devices = DeviceRanks(request.param, tmp_path_factory.mktemp("devices"))
    yield devices
    devices.stop()


@pytest.fixture
def stand_in(devices):
    if devices.kind != STAND_IN:
        pytest.skip("looks inside the stand-in")
    return devices.one


def _train(runs, devices, engine, *overrides, name="run", **options):
    run = runs.train(name, f"engine={engine}", *overrides, on=devices.of(engine), **options)
    assert run.events("start")[0]["device"] != "cpu"
    return run


def _skipped(run):
    return [event["step"] for event in run.events("skipped")]


def _assert_matches_the_cpu(runs, run, overrides, tolerance):
    assert len(_skipped(run)) < 6
    expected = reference_weights(runs.config("reference", *overrides), _skipped(run))
    assert_same_weights(run.final_weights(), expected, tolerance)


def _little_memory(_device):
    return 1000


@SLOW
@pytest.mark.parametrize(
    ("engine", "precision", "tolerance"),
    [("fsdp1", "fp32", 1e-5), ("fsdp2", "fp16", 2e-3), ("fsdp2", "bf16", 1e-2)],
)
def test_a_cached_and_resumed_run_matches_the_cpu(runs, devices, engine, precision, tolerance):
    overrides = (*CACHED, "optim=sgd", "train.clip_norm=0.5")
    _train(runs, devices, engine, *overrides, f"precision={precision}", "run.max_steps=6")
    run = _train(runs, devices, engine, *overrides, f"precision={precision}")
    _assert_matches_the_cpu(runs, run, overrides, tolerance)


@pytest.mark.parametrize(
    ("engine", "option"),
    [
        ("single", "optim=sgd"),
        pytest.param("ddp", "optim._target_=torch.optim.RMSprop", marks=SLOW),
        ("fsdp1", "engine.cpu_offload=true"),
        ("fsdp2", "engine.cpu_offload=true"),
        ("fsdp2", "optim=adamw"),
        pytest.param("fsdp1", "engine.activation_checkpointing=true", marks=SLOW),
    ],
)
def test_skipped_batches_leave_no_trace(runs, devices, engine, option):
    """Among them the very first, one before a thaw, and one in the middle of a phase."""
    overrides = (UNCACHED, option, *([] if option == "optim=sgd" else ["+optim.eps=0.001"]))
    accident = {"ACCIDENT": "nan:1,4,7,11"}
    run = _train(runs, devices, engine, EVENTFUL, *overrides, environment=accident)
    assert _skipped(run) == [1, 4, 7, 11]
    _assert_matches_the_cpu(runs, run, overrides, 1e-4)


def test_a_skipped_batch_leaves_batchnorm_statistics_alone(runs, devices):
    overrides = (UNCACHED, BATCHNORM, "optim=sgd")
    run = _train(runs, devices, "single", EVENTFUL, *overrides, environment={"ACCIDENT": "nan:7"})
    assert _skipped(run) == [7]
    _assert_matches_the_cpu(runs, run, overrides, 1e-4)


def test_inputs_too_large_for_the_free_memory_are_sent_for_each_batch(runs, devices):
    overrides = (*CACHED, "optim=sgd")
    patches = [("finetune_app.core.hardware.free_bytes", _little_memory)]
    run = _train(runs, devices, "single", *overrides, patches=patches)
    _assert_matches_the_cpu(runs, run, overrides, 1e-5)


@SLOW
def test_a_stop_signal_is_heeded_at_once_and_the_resume_is_exact(runs, devices):
    if devices.kind == GPU:
        pytest.skip("a GPU's kernels need not be deterministic")
    overrides = (EVENTFUL, BATCHNORM, UNCACHED, "precision=fp16", "+model.dropout=0.1")
    whole = _train(runs, devices, "fsdp1", *overrides, name="whole")
    config = runs.config("run", "engine=fsdp1", *overrides)
    assert devices.all.call(_is_interrupted, config, {"ACCIDENT": "SIGTERM:7"}) == [True, True]
    run = _train(runs, devices, "fsdp1", *overrides)
    assert run.events("resume")[0]["step"] == 7
    assert_same_weights(run.final_weights(), whole.final_weights())


def _is_interrupted(world, config, environment):
    try:
        train_here(world, config, environment, NO_REPORT)
    except Interrupted:
        world.stop_signal = 0
        return True
    return False


def test_late_results_are_all_logged_and_stop_a_run_that_diverges(runs, devices):
    overrides = (EVENTFUL, UNCACHED, "train.log_every_steps=1", "train.max_skipped=3")
    overrides += ("thaw.phases=[{thaw:[head],steps:40}]", "train.validate_every_epochs=10")
    with pytest.raises(RankFailure, match="3 skipped batches in a row"):
        _train(runs, devices, "single", *overrides, environment={"ACCIDENT": "nan:5,8,9,10"})
    run = Run(runs.folder / "run")
    assert [event["step"] for event in run.events("train")][:6] == [1, 2, 3, 4, 6, 7]
    assert [event["in_a_row"] for event in run.events("skipped")] == [1, 1, 2, 3]


def test_a_run_that_runs_out_of_memory_goes_on_in_smaller_passes(runs, devices):
    overrides = (UNCACHED, "optim=sgd")
    run = _train(runs, devices, "single", EVENTFUL, *overrides, environment={"ACCIDENT": "full:4"})
    assert [event["step"] for event in run.events("resume")] == [4, 4]
    assert "accumulate: 4" in (run.path / "request.yaml").read_text()
    _assert_matches_the_cpu(runs, run, overrides, 1e-5)
    words = EVENTFUL, *overrides, "train.accumulate=4"
    with pytest.raises(RankFailure, match=r"Out of memory.*these: engine\.activation_check"):
        _train(runs, devices, "single", *words, name="never", environment={"ACCIDENT": "full:1"})


def _uploaded_by_two_epochs(world, config, patches=()):
    """Bytes, once all images have been seen."""
    marks = []
    with register_optimizer_step_post_hook(lambda *_: marks.append(timeline.uploaded.total())):
        train_here(world, config, patches=[*NO_REPORT, *patches])
    return marks[-1] - marks[-9]


@pytest.mark.parametrize("trunk", ["true", "false"])
def test_inputs_that_fit_the_free_memory_stay_on_the_device(runs, stand_in, trunk):
    overrides = ("thaw.phases=[{thaw:[layer3,head],steps:16}]", "train.validate_every_epochs=4")
    config = runs.config("run", *overrides, "augment.views=1", f"cache.trunk={trunk}")
    one_batch_of_pixels = 12 * 16 * 16 * 3
    assert stand_in.call(_uploaded_by_two_epochs, config)[0] < one_batch_of_pixels
    config = config.with_values({"run.dir": str(runs.folder / "shared")})
    taken = [("finetune_app.core.hardware.free_bytes", _little_memory)]
    assert stand_in.call(_uploaded_by_two_epochs, config, taken)[0] > 8 * one_batch_of_pixels


def _decision(world, config):
    job, backbone, schedule = prepared(config, world)
    cuts = CutFinder(backbone.module, backbone.layout.stages, backbone.probe)
    plans = []
    for memory in (10**9, 1000):
        with mock.patch("finetune_app.core.hardware.memory_bytes", return_value=memory):
            planner = TrunkPlanner(config, job.dataset, cuts, gpu_cache_bytes(world))
        plans.append(planner.plans(schedule)[0])
    return plans


def test_large_activations_are_cached_only_if_they_stay_on_the_device(runs, devices):
    config = runs.config("run", "thaw.phases=[{thaw:[layer3,head],epochs:2}]")
    fitting, too_large = devices.one.call(_decision, config)[0]
    assert (fitting.cached_stages, too_large.cached_stages) == (3, 0)
    assert "would not fit on the GPU" in too_large.why


@pytest.mark.parametrize("option", ["train.sync_batchnorm=true", "engine.compile=true"])
def test_options_that_need_cudas_own_kernels(runs, devices, option):
    if devices.kind != GPU:
        pytest.skip("needs a real GPU")
    overrides = (UNCACHED, "optim=sgd", *([BATCHNORM] if "batchnorm" in option else []))
    _assert_matches_the_cpu(
        runs, _train(runs, devices, "fsdp2", *overrides, option), overrides, 1e-4
    )


def _break_the_rules(world):
    on_device = torch.ones(3, device=world.device)
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(3)
    with pytest.raises(RuntimeError, match="device type cpu"):
        torch.distributed.all_reduce(torch.ones(3))
    timeline.waits.clear()
    early = on_device.to("cpu", non_blocking=True)
    assert early.isnan().all()
    for waiting in (lambda: on_device[0].item(), on_device.cpu, lambda: on_device[on_device > 0]):
        waiting()
    assert (timeline.waits.total(), early.tolist()) == (3, [1, 1, 1])
    pinned = torch.ones(3).pin_memory()
    hardware.to_device(pinned, world.device)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="overwritten"):
        on_device.cpu()


def test_the_stand_in_catches_what_a_gpu_would_punish(stand_in):
    stand_in.call(_break_the_rules)

"""The CUDA path, under the real torchrun, on up to two GPUs."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
from support.ranks import TIMEOUT
from support.reference import reference_weights
from support.runs import TRAIN_PY, Run, assert_same_weights, torchrun_command

ENGINES = ["single", "ddp", "fsdp1", "fsdp2"]


def _environment():
    # TF32 convolutions are too coarse to compare with the CPU.
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}
    environment["CUDA_VISIBLE_DEVICES"] = environment["TEST_GPUS"]
    if environment["TEST_GPUS"] == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    return environment


@functools.cache
def _gpus():
    if not shutil.which("nvidia-smi"):
        return 0
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(count, env=_environment()))


pytestmark = pytest.mark.skipif(not _gpus(), reason="needs an NVIDIA GPU")


def _train(runs, engine, *overrides):
    ranks = 1 if engine == "single" else min(2, _gpus())
    command = torchrun_command("--standalone", f"--nproc-per-node={ranks}", TRAIN_PY)
    command += runs.overrides("run", "optim=sgd", f"engine={engine}", *overrides)
    subprocess.run(command, env=_environment(), check=True, timeout=TIMEOUT)
    run = Run(runs.folder / "run")
    assert run.events("start")[0]["device"] == "cuda"
    return run


def _assert_matches_the_cpu(runs, run, overrides, tolerance):
    skipped = [event["step"] for event in run.events("skipped")]
    assert len(skipped) < 6
    config = runs.config("reference", "optim=sgd", *overrides)
    assert_same_weights(run.final_weights(), reference_weights(config, skipped), tolerance)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2), ("fp16", 2e-3)]
)
def test_a_resumed_run_matches_the_cpu(runs, engine, precision, tolerance):
    overrides = ("augment.views=1", "cache.trunk=true", "train.clip_norm=0.5")
    _train(runs, engine, *overrides, f"precision={precision}", "run.max_steps=6")
    run = _train(runs, engine, *overrides, f"precision={precision}")
    _assert_matches_the_cpu(runs, run, overrides, tolerance)


@pytest.mark.parametrize(
    ("engine", "option"),
    [
        ("fsdp1", "engine.cpu_offload"),
        ("fsdp2", "engine.cpu_offload"),
        ("fsdp2", "engine.compile"),
        ("fsdp1", "engine.activation_checkpointing"),
    ],
)
def test_engine_options_match_the_cpu(runs, engine, option):
    run = _train(runs, engine, "cache.trunk=false", f"{option}=true")
    _assert_matches_the_cpu(runs, run, ["cache.trunk=false"], 1e-4)


@pytest.mark.skipif(_gpus() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("engine", ENGINES[1:])
def test_synced_batchnorm_matches_one_process(runs, engine):
    overrides = ("+model.batchnorm=true", "cache.trunk=false")
    run = _train(runs, engine, *overrides, "train.sync_batchnorm=true")
    _assert_matches_the_cpu(runs, run, overrides, 1e-4)

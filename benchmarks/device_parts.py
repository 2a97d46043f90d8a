"""The parts of device_check.py. Each runs on the device, and most are held against the CPU."""

import csv
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from device_bench import FITTED, Bench, Part, assert_same_loss
from device_timing import MODELS, SMALL_MODELS, time_against_other_loops
from PIL import Image
from support.devices import GPU, count_waits
from support.image_text import image_text_model
from support.photos import make_photos
from support.planted import planted_set
from support.reference import reference_weights
from support.runs import REPOSITORY, Run, assert_same_weights

from finetune_app.models.heads.kinds import HEADS, POOLED

MAX_WAITS_A_STEP = 0.1
MAX_WAITS_A_VALIDATION = 4
CLIPPED = "augment.views=1", "cache.trunk=true", "optim=sgd", "train.clip_norm=0.5"
TIMM = "model._target_=null", "model.pretrained=false", "data.image_size=32"
NUMBER = re.compile(r"(-?\d+\.\d+(?:e-?\d+)?|\d+e-\d+)")
TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2}


def engine(name: str, bench: Bench) -> None:
    """Three phases on a cached trunk, stopped and resumed, against a plain loop."""
    precision = {"single": "bf16", "fsdp1": "fp16"}.get(name, "fp32")
    bench.train(*CLIPPED, f"precision={precision}", "run.max_steps=6", engine=name)
    _assert_as_a_plain_loop(bench, bench.train(*CLIPPED, f"precision={precision}", engine=name))


def kill_and_resume(bench: Bench) -> None:
    words = *CLIPPED, "model._target_=support.nets.Eventful"
    with suppress(EOFError, ConnectionError):  # of the pipe to the rank
        bench.train(*words, environment={"ACCIDENT": "SIGKILL:7"})
    run = Run(bench.runs.folder / "device")
    bench.command("resume", run.path)
    assert [event["step"] for event in run.events("resume")] == [4]
    _assert_as_a_plain_loop(bench, run)


def _assert_as_a_plain_loop(bench: Bench, run: Run) -> None:
    skipped = [event["step"] for event in run.events("skipped")]
    assert len(skipped) < 6, skipped  # fp16 first has to find its scale
    expected = reference_weights(bench.runs.config("reference", *CLIPPED), skipped)
    assert_same_weights(run.final_weights(), expected, TOLERANCES[run.summary["precision"]])


def waits(name: str, options: list[str], bench: Bench) -> dict[str, Any]:
    """How often the host waits for the device, with BatchNorm, clipping and a log of each step."""
    config = bench.runs.config(
        "run",
        f"engine={name}",
        "+model.batchnorm=true",
        "thaw.phases=[{thaw:[layer3,head],steps:24}]",
        "train.clip_norm=1",
        "train.validate_every_epochs=3",
        "train.log_every_steps=1",
        "cache.trunk=false",
        *options,
    )
    for step, validation in bench.devices.of(name).call(count_waits, config):
        assert sum(step.values()) <= MAX_WAITS_A_STEP, step
        assert sum(validation.values()) <= MAX_WAITS_A_VALIDATION, validation
    return {"a_step": round(sum(step.values()), 3), "a_validation": sum(validation.values())}


def task(name: str, bench: Bench) -> None:
    bench.train_as_on_the_cpu(*planted_set(bench.runs.folder / "set", name), "data.batch_size=32")


def several_outputs(bench: Bench) -> None:
    files = sorted(bench.photos.glob("train/*/*"))
    labels = bench.runs.folder / "labels.csv"
    rows = [(file, file.parent.name, np.asarray(Image.open(file)).mean()) for file in files]
    with labels.open("w", newline="") as table:
        csv.writer(table).writerows([("file", "label", "level"), *rows])
    data = "data=csv", f"data.labels={labels}", "data.label_column=[label,level]"
    bench.train_as_on_the_cpu(*data, "task=multi_output")


def head(kind: str, bench: Bench) -> None:
    model = *TIMM, "model.name=test_resnet", f"model.head_type={kind}"
    if kind == "patches":
        # Its fit draws positions by their rank, so noise of 1e-6 moves the weights after it by 20%.
        # The fit is held to the CPU's loss, and the weights to those of a head that steps train.
        on_device = bench.runs.train("fit", FITTED, *model, on=bench.devices.one)
        assert_same_loss(on_device, bench.runs.train("cpu-fit", FITTED, *model))
        model = *model, "thaw.phases=[{thaw:[head],steps:2},{thaw:[top:50%],steps:4}]"
    bench.train_as_on_the_cpu(*model)


def transformers_model(bench: Bench) -> None:
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "image_size": 16, "patch_size": 8}
    model = ViTModel(ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes))
    folder = bench.runs.folder / "vit"
    model.save_pretrained(folder)
    bench.train_as_on_the_cpu("model=huggingface", "model._target_=null", f"model.name={folder}")


def search(bench: Bench) -> dict[str, Any]:
    """Its choices follow from timings, so only its model can be held to anything."""
    models = json.dumps(list(map(str, bench.weights or ["test_resnet", "test_vit"])))
    run = bench.train(
        FITTED,
        "model=auto",
        "model._target_=null",
        f"model.pretrained={bool(bench.weights)}",
        f"search.models={models}",
        "search.image_sizes=[32,48]",
        "data.image_size=null",
        "data.batch_size=16",
    )
    assert not run.events("warning"), run.events("warning")
    [choice] = (event for event in run.events("decision") if event["question"] == "Which model?")
    assert len(choice["evidence"]) > 1
    assert run.summary["validation"]["accuracy"] > run.summary["validation"]["baseline"]["accuracy"]
    return {"choice": choice["choice"]}


def planner(bench: Bench) -> None:
    run = bench.train("thaw.planner=auto", FITTED, "run.minutes=60", "run.max_steps=3")
    assert [event["passed"] for event in run.events("audit")] == [True, True]


def folds(bench: Bench) -> None:
    words = f"data.root={bench.photos / 'train'}", "data.folds=2"
    on_device, on_cpu = bench.train_as_on_the_cpu(*words)
    table = "out_of_fold.csv"
    _assert_same_text((on_device.path / table).read_text(), (on_cpu.path / table).read_text(), 0.05)


def distillation(bench: Bench) -> None:
    more = make_photos(bench.runs.folder / "more", {"red": 6, "blue": 6}, seed=2)
    words = f"distill.teacher={bench.model}", f"distill.unlabelled={more}"
    assert bench.train_as_on_the_cpu(*words)[0].summary["distillation"]["unlabelled"] == 12


def train(bench: Bench) -> None:
    """With its review and its report."""
    bench.command("train", *bench.runs.overrides("run", FITTED, "precision=auto"))
    assert not json.loads((bench.runs.folder / "run/review.json").read_text())["notes"]
    assert (bench.runs.folder / "run/report.html").exists()


def printing(name: str, options: list[str], bench: Bench) -> None:
    words = name, bench.model, bench.held_out, "--precision=fp32", *options
    _assert_same_text(bench.command(*words), bench.command_on_the_cpu(*words), 1e-3)


def compare(bench: Bench) -> None:
    words = "compare", bench.model, bench.model, bench.held_out, "--precision=fp32"
    _assert_same_text(bench.command(*words), bench.command_on_the_cpu(*words), 1e-3)


def zero_shot(bench: Bench) -> None:
    """The model is made on the host, and predicts on the device."""
    source = image_text_model(bench.runs.folder / "siglip")
    model = bench.runs.folder / "names"
    words = "red", "green", "blue", "--model", source, "--output", model
    bench.command("zero-shot", *words, uses_the_device=False)
    predict = "predict", model, bench.held_out, "--precision=fp32", "--probabilities"
    _assert_same_text(bench.command(*predict), bench.command_on_the_cpu(*predict), 1e-3)


def embed(bench: Bench) -> None:
    words = "embed", bench.model, bench.held_out, "--precision=fp32", "--output"
    on_device = bench.runs.folder / "device.npz"
    on_cpu = bench.runs.folder / "cpu.npz"
    bench.command(*words, on_device)
    bench.command_on_the_cpu(*words, on_cpu)
    expected = np.load(on_cpu)["embeddings"]
    np.testing.assert_allclose(np.load(on_device)["embeddings"], expected, atol=1e-4)


def explain(bench: Bench) -> None:
    words = "explain", bench.model, next(bench.held_out.glob("*/*")), "--output"
    bench.command(*words, bench.runs.folder / "device")
    bench.command_on_the_cpu(*words, bench.runs.folder / "cpu")
    on_device = _only_picture(bench.runs.folder / "device")
    on_cpu = _only_picture(bench.runs.folder / "cpu")
    assert np.abs(on_device - on_cpu).mean() < 1


def _only_picture(folder: Path) -> np.ndarray:
    [file] = folder.iterdir()
    return np.asarray(Image.open(file), float)


def suggest(bench: Bench) -> None:
    output = bench.runs.folder / "next.csv"
    more = make_photos(bench.runs.folder / "more", {"red": 6, "blue": 6}, seed=2)
    bench.command("suggest", bench.model, more, "--count=5", "--output", output)
    with output.open() as rows:
        assert len({row["path"] for row in csv.DictReader(rows)}) == 5


def on_the_host(name: str, expected: str, bench: Bench) -> None:
    """A command that runs no model on the device must still work beside one."""
    if name == "plan":
        words = bench.runs.overrides(None)
    else:
        words = [bench.model, "--output", bench.runs.folder / "output"]
    assert expected in bench.command(name, *words, uses_the_device=False)


def _assert_same_text(text: str, expected: str, tolerance: float) -> None:
    """The words must be equal, and the numbers between them close."""
    pieces = NUMBER.split(text)
    expected_pieces = NUMBER.split(expected)
    assert len(pieces) > 1
    assert pieces[::2] == expected_pieces[::2]
    numbers = np.array(pieces[1::2], float)
    np.testing.assert_allclose(numbers, np.array(expected_pieces[1::2], float), atol=tolerance)


def timing(family: str, cached: bool, bench: Bench) -> dict[str, float]:
    model = (MODELS if bench.devices.kind == GPU else SMALL_MODELS)[family]
    noise = bench.photos.with_name(f"noise-{model.side}")
    return bench.devices.one.call(
        time_against_other_loops, model, cached, bench.runs.folder, noise
    )[0]


def gpu_tests(bench: Bench) -> dict[str, str]:
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py", "-k", "not stand"]
    tests = subprocess.run(
        [*command, "-m", "not slow", "-p", "no:cacheprovider"],
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        text=True,
        timeout=bench.deadline - time.monotonic(),  # its ranks end when their pipes close
    )
    assert tests.returncode == 0, tests.stdout
    return {"summary": tests.stdout.strip().rpartition("\n")[2]}


def _options(group: str) -> list[str]:
    return sorted({file.stem for file in (REPOSITORY / "conf" / group).glob("*.yaml")} - {"auto"})


PARTS: dict[str, Part] = {
    **{f"engine/{name}": partial(engine, name) for name in _options("engine")},
    "waits/single": partial(
        waits, "single", ["optim=sgd", "train.mixup=0.5", "train.class_weights=balanced"]
    ),
    "waits/ddp": partial(waits, "ddp", ["train.accumulate=2"]),
    "waits/fsdp1": partial(waits, "fsdp1", ["precision=fp16"]),
    "waits/fsdp2": partial(waits, "fsdp2", ["precision=bf16", "cache.trunk=true"]),
    **{f"task/{name}": partial(task, name) for name in _options("task")},
    "task/multi_output": several_outputs,
    **{f"head/{kind}": partial(head, kind) for kind in (POOLED, *HEADS)},
    "transformers": transformers_model,
    "search": search,
    "planner": planner,
    "folds": folds,
    "distillation": distillation,
    "command/train": train,
    "command/predict": partial(printing, "predict", ["--probabilities"]),
    "command/evaluate": partial(printing, "evaluate", []),
    "command/compare": compare,
    "command/zero-shot": zero_shot,
    "command/embed": embed,
    "command/explain": explain,
    "command/suggest": suggest,
    "command/plan": partial(on_the_host, "plan", "Phase 2"),
    "command/report": partial(on_the_host, "report", "Wrote"),
    "command/export": partial(on_the_host, "export", "the same answer for 100.0%"),
    "command/resume": kill_and_resume,
    **{
        f"timing/{family}_{phase}": partial(timing, family, phase == "cached")
        for family in MODELS
        for phase in ("thawed", "cached")
    },
}
# On the stand-in, these are part of the test suite.
GPU_PARTS: dict[str, Part] = {"tests": gpu_tests}

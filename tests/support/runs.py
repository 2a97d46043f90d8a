"""Start runs of a tiny model, in this process, on standing ranks or in processes of their own."""

import importlib
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from finetune_app.core.deadline import Deadline
from finetune_app.core.world import World
from finetune_app.engines.strategy import Strategy
from finetune_app.models.build import new_backbone
from finetune_app.run.plan import Launch, build_schedule, laid_out, open_labelled_source, resolve
from finetune_app.run.train import run_training
from support.configs import quickly_composed
from support.ranks import CONTEXT, TIMEOUT, rank_environments

REPOSITORY = Path(__file__).parents[2]
TRAIN_PY = str(REPOSITORY / "train.py")
THREE_PHASES = (
    "thaw.phases=[{thaw:[head],steps:4},{thaw:[layer2,layer3],steps:5},{thaw:[all],steps:4}]"
)


@dataclass
class Run:
    path: Path

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    def events(self, kind=None):
        events = map(json.loads, (self.path / "events.jsonl").read_text().splitlines())
        return [event for event in events if kind in (None, event["event"])]

    def checkpoints(self):
        return sorted((self.path / "checkpoints").glob("step-*"))

    def stored(self, prefix, checkpoint=None):
        """Tensors of a checkpoint, read with torch's own loader."""
        folder = checkpoint or self.checkpoints()[-1]
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if key.startswith(prefix)
        }
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}

    def final_weights(self):
        """A checkpoint holds only what has been trained."""
        return load_file(self.path / "start" / "model.safetensors") | self.stored("model.")

    def best_weights(self):
        return load_file(self.path / "model" / "model.safetensors")

    def snapshot(self):
        files = (path for path in self.path.rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_same_weights(first, second, tolerance=0.0):
    assert first
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def prepared(config, world=None):
    """The plan, the backbone and the schedule of a run that is not started."""
    world = world or World()
    launch = Launch(world, world.size, Strategy("single", 1), Deadline(None, time.time()))
    plan, backbone = resolve(config, open_labelled_source(config, world), launch)
    backbone = backbone or new_backbone(plan.config, plan.dataset.classes)  # on the other ranks
    return plan, backbone, laid_out(build_schedule(plan.config, backbone, launch.strategy), plan)


def train_here(world, config, environment=(), patches=()):
    """`patches` pairs dotted names with what replaces them."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment))
        for name, replacement in patches:
            stack.enter_context(mock.patch(name, replacement))
        run_training(config, world)


def _run_entry(environment, arguments, log, before):
    from finetune_app.cli.train import train

    os.environ.update(environment)
    # It read the environment as the fork server imported it.
    importlib.reload(importlib.import_module("huggingface_hub.constants"))
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    sys.argv = ["train.py", *arguments]
    if before:
        before()
    train()


class Runs:
    def __init__(self, folder, photos):
        self.folder, self.photos = folder, photos

    def overrides(self, name, *extra):
        """Later values replace earlier ones."""
        defaults = [
            *("data=folder", f"data.root={self.photos}", "data.image_size=16"),
            *("data.batch_size=12", "model._target_=support.nets.Net", "precision=fp32"),
            *(THREE_PHASES, "thaw.warmup_steps=2", "thaw.depth_decay=0.5", "run.threads=1"),
            *("train.update_batchnorm=thawed", "train.validate_every_epochs=1", "optim.lr=0.01"),
            "data.group_look_alikes=false",  # it would download weights
            *("tracker=none", f"cache.dir={self.folder / 'cache'}"),
            *([f"run.dir={self.folder / name}"] if name else []),
        ]
        return list({item.partition("=")[0]: item for item in (*defaults, *extra)}.values())

    def config(self, name, *extra):
        return quickly_composed(self.overrides(name, *extra))

    def train(self, name, *extra, on=None, environment=(), patches=(), report=False):
        if not report:  # drawing it takes longer than training these models
            slow = "finetune_app.report.page.write_report", "finetune_app.run.train.review_run"
            patches = [*patches, *((name, do_nothing) for name in slow)]
        arguments = self.config(name, *extra), environment, patches
        if on:
            on.call(train_here, *arguments)
        else:
            train_here(World(), *arguments)
        return Run(self.folder / name)

    def start(self, name, *extra, ranks=1, environment=(), prepare=None, bare=False):
        """Fresh processes through the real entry, as torchrun would start them."""
        environments = rank_environments(ranks) if ranks > 1 else [dict(os.environ)]
        words = [*extra, f"run.dir={self.folder / name}"] if bare else self.overrides(name, *extra)
        arguments = words, self.folder / "output.txt", prepare
        processes = [
            CONTEXT.Process(target=_run_entry, args=(own | dict(environment), *arguments))
            for own in environments
        ]
        for process in processes:
            process.start()
        return processes

    def launch(self, *arguments, **options):
        """The exit codes. As under torchrun, a rank that is killed takes the others with it."""
        processes = self.start(*arguments, **options)
        while running := [process for process in processes if process.is_alive()]:
            if any((process.exitcode or 0) < 0 for process in processes):
                for process in running:
                    process.kill()
            assert wait([process.sentinel for process in running], TIMEOUT), "the ranks hang"
        return [process.exitcode for process in processes]

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()


def do_nothing(*_):
    pass


def torchrun_command(*arguments):
    return [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]


def torchrun(*arguments, cwd, environment=(), flags=()):
    """Two ranks of train.py under the real launcher."""
    flags = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *flags)
    return subprocess.run(
        torchrun_command(*flags, TRAIN_PY, *arguments),
        cwd=cwd,
        env=os.environ | dict(environment),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )

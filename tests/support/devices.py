"""Ranks on real GPUs or on the stand-in, and a count of how often their hosts wait for them."""

import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch

from finetune_app.run.train import run_training
from finetune_app.training.trainer import Trainer
from support import stand_in
from support.ranks import Ranks
from support.stand_in import timeline

GPU, STAND_IN = "gpu", "stand-in"


def _show_gpus(environment=os.environ):
    """conftest.py hides the GPUs, and notes which there were."""
    if "TEST_GPUS" in environment:
        environment["CUDA_VISIBLE_DEVICES"] = environment["TEST_GPUS"]
        if environment["TEST_GPUS"] == "all":
            del environment["CUDA_VISIBLE_DEVICES"]
    return environment


def _use_gpus():
    _show_gpus()["NVIDIA_TF32_OVERRIDE"] = "0"  # for the references, which do not set up the GPU


@functools.cache
def gpu_count():
    if not shutil.which("nvidia-smi"):
        return 0
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(count, env=_show_gpus(dict(os.environ))))


def why_missing(kind):
    if kind == GPU:
        return None if gpu_count() else "needs an NVIDIA GPU"
    return None if stand_in.COMPILER else "the stand-in device needs a C++ compiler"


class DeviceRanks:
    """One rank for `single`, and two for the other engines where there are two devices."""

    def __init__(self, kind, folder):
        self.kind = kind
        if kind == GPU:
            most, options = min(2, gpu_count()), (_use_gpus, multiprocessing.get_context("spawn"))
        else:
            stand_in.build()
            most, options = 2, (stand_in.install,)
        self.one = Ranks(1, folder, *options)
        self.all = Ranks(most, folder, *options) if most > 1 else self.one

    def of(self, engine):
        return self.one if engine == "single" else self.all

    def stop(self):
        self.one.stop()
        self.all.stop()


@contextmanager
def _counting(device):
    """Yields a count of the waits so far, by place."""
    if device.type != "cuda":
        yield timeline.waits
        return
    waits, wait_for_event = Counter(), torch.cuda.Event.synchronize

    def note(message, _category, filename, line, *_):
        if "synchroniz" in str(message):
            waits[f"{os.path.basename(filename)}:{line}"] += 1

    def counted(event):  # torch's own warnings leave these out
        waits["an event"] += 1
        wait_for_event(event)

    with (
        warnings.catch_warnings(action="always"),
        mock.patch("warnings.showwarning", note),
        mock.patch.object(torch.cuda.Event, "synchronize", counted),
    ):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


def count_waits(world, config):
    """The waits of a step, on average between a run's last two validations, and of a validation.

    Each comes as a count by place.
    """
    validate, marks = Trainer._validate, []
    with _counting(world.device) as waits:

        def marked(trainer, *arguments):
            before = waits.copy()
            result = validate(trainer, *arguments)
            marks.append((trainer.progress.step, before, waits.copy()))
            return result

        with (
            mock.patch.object(Trainer, "_validate", marked),
            mock.patch("finetune_app.run.train.review_run"),  # these two only take time
            mock.patch("finetune_app.report.page.write_report"),
        ):
            run_training(config, world)
    (first, _, start), (last, end, _) = marks[-2:]
    in_steps = {place: count / (last - first) for place, count in (end - start).items()}
    in_validations = (after - before for _, before, after in marks)
    return in_steps, dict(max(in_validations, key=Counter.total))

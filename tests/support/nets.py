"""Small models, written as a user would write theirs."""

import os
import signal
from pathlib import Path

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, batchnorm):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=not batchnorm)
        self.norm = nn.BatchNorm2d(width) if batchnorm else nn.GroupNorm(1, width)

    def forward(self, x):
        return x + torch.tanh(self.norm(self.conv(x)))


class Net(nn.Module):
    """An odd width makes uneven shards, and `gain` stays in the root FSDP unit."""

    def __init__(self, num_classes, batchnorm=False, dropout=0.0, width=5):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, width, 1, 1))
        self.conv = nn.Conv2d(3, width, 3, stride=2, padding=1)
        self.layer1 = nn.Sequential(Block(width, batchnorm), Block(width, batchnorm))
        self.layer2 = nn.Sequential(Block(width, batchnorm), Block(width, batchnorm))
        self.layer3 = nn.Sequential(Block(width, batchnorm))
        self.drop = nn.Dropout(dropout)
        self.fc = nn.Linear(width, num_classes)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(self.conv(x) * self.gain)))
        return self.fc(self.drop(x.mean((2, 3))))


class Prototypes(nn.Module):
    def __init__(self, width, num_classes):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(num_classes, width))

    def forward(self, x):
        return x @ self.prototypes.T


class WithPrototypes(Net):
    """Its head has no `weight`."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.fc = Prototypes(5, num_classes)


def build_net(num_classes):
    return Net(num_classes)


class HeadFirst(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.fc = nn.Linear(4, num_classes)
        self.features = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.fc(self.features(x).mean((2, 3)))


class Awkward(Net):
    """Has all that could trip the audit, and a forward that depends on its data."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.unused = nn.Linear(2, 2)
        self.layer3[0].spare = nn.Parameter(torch.ones(3))
        nn.init.zeros_(self.layer3[0].norm.weight)
        self.layer2[1].conv.weight = self.layer1[0].conv.weight

    def forward(self, x):
        x = self.layer1(self.conv(x) * self.gain)
        if not self.training and x.isfinite().all():
            x = self.layer2(x)
        return self.fc(self.layer3(x).mean((2, 3)))


class Bypassed(Net):
    """The image also reaches the logits directly, so all data flows through no one place."""

    def forward(self, x):
        return super().forward(x) + x.mean((2, 3))


class OwnHabits(nn.Module):
    """Has a table that it never trains, a loose norm, and a cache for evaluation mode."""

    def __init__(self, num_classes):
        super().__init__()
        self.table = nn.Parameter(torch.ones(4, 1, 1), requires_grad=False)
        self.conv, self.norm, self.body = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)
        self.fc = nn.Linear(4, num_classes)
        self.offsets, self.cached_offsets = nn.Parameter(torch.zeros(num_classes)), None

    def train(self, mode=True):
        if mode:
            self.cached_offsets = None
        return super().train(mode)

    def forward(self, x):
        offsets = self.offsets * 20
        if not self.training:
            self.cached_offsets = offsets if self.cached_offsets is None else self.cached_offsets
            offsets = self.cached_offsets
        return self.fc(self.body(self.norm(self.conv(x)) * self.table).mean((2, 3))) + offsets


class Eventful(Net):
    """Has an accident in a chosen training forward pass, counted from 1, on the last rank.

    The ACCIDENT variable says which, as in `nan:3,4` or `SIGKILL:7`, so the config stays the
    same. With ACCIDENT_MARK, a signal is sent only once over all launches. Under `full:4`, the
    memory holds 4 images once more than the head is trained.
    """

    def __init__(self, num_classes, batchnorm=False, dropout=0.0):
        super().__init__(num_classes, batchnorm, dropout)
        self.passes = 0
        # NaN goes in below a BatchNorm. The head also runs when the trunk is cached.
        place = self.layer3 if os.environ.get("ACCIDENT", "").startswith("nan") else self.fc
        place.register_forward_pre_hook(self._accident)

    def _accident(self, module, inputs):
        kind, _, when = os.environ.get("ACCIDENT", "").partition(":")
        if not (self.training and torch.is_grad_enabled()):
            return None
        self.passes += 1
        if kind == "full" and inputs[0].requires_grad and len(inputs[0]) > int(when):
            raise torch.OutOfMemoryError
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if kind == "full" or not is_last or str(self.passes) not in when.split(","):
            return None
        if kind == "nan":
            return inputs[0] * torch.nan
        if kind == "error":
            raise RuntimeError("the last rank tripped")
        mark = os.environ.get("ACCIDENT_MARK")
        if not (mark and Path(mark).exists()):
            if mark:
                Path(mark).write_text(str(os.getpid()))
            os.kill(os.getpid(), getattr(signal, kind))
        return None


class Memoriser(nn.Sequential):
    """Its random features are enough for a head to learn a few hundred labels by heart."""

    def __init__(self, num_classes):
        features = nn.Conv2d(3, 48, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten()
        super().__init__(*features, nn.Linear(48 * 16, num_classes))

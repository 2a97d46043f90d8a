"""A model that starts from a cut computes what the whole model does."""

import pytest
import torch
from support.nets import Awkward, Bypassed, Net
from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.models.build import build_backbone
from finetune_app.models.network import Cut, Network
from finetune_app.training.trunk_plan import CutFinder

FAMILIES = [
    ("timm", "resnet10t", {}),
    ("timm", "vit_tiny_patch16_224", {"depth": 3}),
    ("timm", "eva02_tiny_patch14_224", {"depth": 2, "patch_size": 16}),
    ("timm", "swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1, 1, 2, 1]}),
    ("timm", "convnext_atto", {"dims": [8, 8, 16, 16]}),
    ("timm", "efficientnet_b0", {"drop_rate": 0.2}),
    ("torchvision", "resnet18", {}),
    ("torchvision", "mobilenet_v3_small", {}),
]


class NoisyStem(Net):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5, self.training))


def _cuts(config, scratch):
    torch.manual_seed(0)
    backbone = build_backbone(config, "abc", 32, scratch)
    for name, buffer in backbone.module.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    stages = backbone.layout.stages
    finder = CutFinder(backbone.module, stages, backbone.probe)
    return backbone.module.eval(), [finder.deepest(count) for count in range(1, len(stages))]


@pytest.mark.parametrize(("library", "name", "args"), FAMILIES, ids=[f[1] for f in FAMILIES])
def test_every_boundary_is_a_cut_and_the_parts_add_up(tmp_path, library, name, args):
    model, cuts = _cuts(ModelConfig(library, name, pretrained=False, args=args), tmp_path)
    assert [getattr(cut, "frozen_stages", cut) for cut in cuts] == list(range(1, len(cuts) + 1))
    network = Network(model)
    images = torch.randn(3, 3, 32, 32)
    with torch.no_grad():
        expected = model(images)
        activations = images
        for start, stop in zip([None, *cuts], cuts, strict=False):
            network.start = start
            network.stop = stop
            activations = network(activations)
            network.start = stop
            network.stop = None
            torch.testing.assert_close(network(activations.clone()), expected)


@pytest.mark.parametrize(
    ("model", "reason"), [(Bypassed, "flows around"), (NoisyStem, "random or differs in training")]
)
def test_a_model_without_a_sound_cut_says_why(tmp_path, model, reason):
    _, cuts = _cuts(ModelConfig(_target_=f"{model.__module__}.{model.__name__}"), tmp_path)
    assert len(cuts) == 4
    assert all(reason in cut for cut in cuts)


def test_no_cut_lies_above_a_tied_or_sometimes_skipped_layer(tmp_path):
    _, cuts = _cuts(ModelConfig(_target_=f"support.nets.{Awkward.__name__}"), tmp_path)
    assert {cut.module for cut in cuts if isinstance(cut, Cut)} == {"layer1"}


def test_a_pass_from_a_cut_makes_its_placeholders_only_once(tmp_path):
    model, cuts = _cuts(ModelConfig(_target_="support.nets.Net"), tmp_path)
    network = Network(model)
    activations = torch.randn(3, 5, 16, 16)
    network.start = cuts[2]
    first = network(activations)
    with torch.profiler.profile() as profile:
        assert network(activations).equal(first)
    assert not [event for event in profile.events() if "full" in event.name]

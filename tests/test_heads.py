"""Our own heads go on any library's model, and through everything that its own head does."""

import json

import pytest
import torch
from support.backbones import CLASSES, build, write
from support.runs import assert_same_weights
from torch import nn

from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.inference.predictor import Predictor
from finetune_app.models.backbone import load_start, save_start
from finetune_app.models.heads.head import HeadDesign
from finetune_app.models.heads.kinds import HEADS
from finetune_app.models.model_folder import read_model
from finetune_app.models.network import capture_features
from finetune_app.training.head_fit import fittable_parameters
from finetune_app.training.trunk_plan import CutFinder

KINDS = ["depths", "grid", "patches"]
FAMILIES = {
    "resnet": ("timm", "resnet10t", {}),
    "vit": ("timm", "vit_tiny_patch16_224", {"depth": 4, "embed_dim": 12, "patch_size": 8}),
    "swin": ("timm", "swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1, 1, 1, 1]}),
    "convnext": ("timm", "convnext_atto", {"dims": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}),
    "mobilenet": ("torchvision", "mobilenet_v3_small", {}),
}


def sequence(num_classes):
    stages = (nn.Sequential(nn.Conv2d(n, n + 1, 3, 2, 1), nn.Tanh()) for n in range(3, 7))
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, num_classes))


def config_of(family, kind, folder):
    if family == "sequence":
        return ModelConfig(_target_=f"{__name__}.sequence", head_type=kind)
    if family == "transformers":
        hf = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
        settings = hf.Dinov2Config(num_hidden_layers=4, image_size=32, patch_size=8, **sizes)
        hf.Dinov2Model(settings).save_pretrained(folder / "checkpoint")
        return ModelConfig("huggingface", str(folder / "checkpoint"), head_type=kind)
    library, name, args = FAMILIES[family]
    return ModelConfig(library, name, pretrained=False, args=args, head_type=kind)


def test_depths_reads_two_earlier_stages_and_then_the_library_s_own_features(tmp_path):
    ours, plain = (
        build(tmp_path, config_of("resnet", kind, tmp_path), 64) for kind in ("depths", "auto")
    )
    net, images = plain.module, torch.randn(2, 3, 64, 64)
    net.load_state_dict(ours.module.state_dict(), strict=False)
    *maps, last = net.forward_intermediates(images, indices=3, intermediates_only=True)
    with capture_features(ours.module.get_submodule(ours.probe.head[-1])) as taken:
        ours.module(images)
        expected = [*(own.mean((2, 3)) for own in maps), net.forward_head(last, pre_logits=True)]
        torch.testing.assert_close(taken(), torch.cat(expected, 1))
    assert (ours.feature_widths, plain.feature_widths) == ((128, 256, 512), (512,))
    assert [s.name for s in ours.layout.stages] == [s.name for s in plain.layout.stages]


@pytest.mark.parametrize("size", [64, 56])
def test_grid_reads_each_quarter_of_the_finer_stage_too(tmp_path, size):
    ours, plain = (
        build(tmp_path, config_of("resnet", kind, tmp_path), size) for kind in ("grid", "auto")
    )
    plain.module.load_state_dict(ours.module.state_dict(), strict=False)
    images = torch.randn(2, 3, size, size)
    maps = plain.module.forward_intermediates(images, indices=3, intermediates_only=True)
    quarters = nn.AdaptiveAvgPool2d(2)(maps[0]).movedim(1, -1).flatten(1)
    with capture_features(ours.module.new_head) as taken:
        ours.module(images)
        torch.testing.assert_close(
            taken(), torch.cat([quarters, *(m.mean((2, 3)) for m in maps)], 1)
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", [*FAMILIES, "sequence", "transformers"])
def test_a_head_is_stored_cached_and_trained_on(tmp_path, family, kind):
    config = config_of(family, kind, tmp_path)
    backbone, images = build(tmp_path, config), torch.randn(2, 3, 32, 32)
    stages, expected = backbone.layout.stages, backbone.module(images)
    assert stages[-1].modules == ("new_head",)
    cut = CutFinder(backbone.module, stages, backbone.probe).deepest(len(stages) - 1)
    assert cut.module == "new_head"

    save_start(tmp_path / "start", backbone, CLASSES)
    folder = write(tmp_path / "model", backbone)
    stored = json.loads((folder / "config.json").read_text())
    assert stored.keys().isdisjoint({"pretrained_cfg", "model_type"})
    name = str(folder) if family == "transformers" else config.name
    again = ModelConfig(
        config.library, name, config._target_, weights=str(folder), args=config.args
    )
    for loaded in (
        load_start(tmp_path / "start", config),
        read_model(folder, trust_code=True),
        build(tmp_path, again),
    ):
        torch.testing.assert_close(loaded.module(images), expected)


def test_an_unknown_head_is_refused_with_the_known_ones(runs):
    with pytest.raises(UserError, match="one of auto, pooled, depths, grid, patches, not"):
        runs.train("run", "model.head_type=deep")


class Peaks(HeadDesign):
    """A kind that is neither linear nor local."""

    earlier_stages, takes_pooled = 1, False

    def create(self, classes):
        width = self.taps[-1].width
        return nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, classes))

    def join(self, found, images):
        return found[0].flatten(2).amax(2)


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_a_new_kind_of_head_needs_only_its_class_and_its_name(tmp_path, monkeypatch, family):
    monkeypatch.setitem(HEADS, "peaks", Peaks)
    backbone, plain = (
        build(tmp_path, config_of(family, name, tmp_path), 64) for name in ("peaks", "auto")
    )
    predictor = Predictor.on_cpu(write(tmp_path / "model", backbone), trust_code=False)
    decoded = torch.randint(256, (2, *predictor.preprocessing.decoded_shape), dtype=torch.uint8)
    logits, embeddings = predictor.logits_and_embeddings(decoded)
    torch.testing.assert_close(logits, backbone.module(images := predictor.inputs(decoded)))

    plain.module.load_state_dict(backbone.module.state_dict(), strict=False)
    maps = plain.module.forward_intermediates(images, intermediates_only=True)
    if family == "resnet":  # timm leaves a ViT's class token out of these
        torch.testing.assert_close(embeddings, maps[-2].amax((2, 3)))
    assert len(backbone.architecture.head.taps) == 1
    assert not fittable_parameters(backbone)  # a direct fit would leave its first layer random


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_without_stages_is_refused(tmp_path, kind):
    with pytest.raises(UserError, match="hand maps or tokens on"):
        build(tmp_path, ModelConfig(_target_="support.nets.HeadFirst", head_type=kind))


@pytest.mark.parametrize("kind", KINDS)
def test_engines_and_ranks_agree(runs, two_ranks, kind):
    phases = "thaw.phases=[{thaw:[head],steps:3},{thaw:[layer2],steps:3},{thaw:[all],steps:3}]"
    stages = "+model.stages={stem:[conv],layer1:[layer1],layer2:[layer2],top:[layer3],head:[fc]}"
    common = f"model.head_type={kind}", phases, stages, "optim=sgd", "augment.views=1"
    plain = runs.train("plain", *common, "cache.trunk=false")
    assert not plain.final_weights()["conv.weight"].equal(
        load_start(plain.path / "start", ModelConfig()).module.conv.weight
    )
    for engine in ("ddp", "fsdp1", "fsdp2"):
        run = runs.train(engine, *common, f"engine={engine}", "cache.trunk=true", on=two_ranks)
        assert_same_weights(run.final_weights(), plain.final_weights(), 1e-5)

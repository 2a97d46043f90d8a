"""Stages, cuts and weights for the architectures that users bring."""

import os
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from finetune_app.models.cuts import find_cuts
from finetune_app.models.trunk import TrunkFactory
from safetensors.torch import save_file
from support.nets import HeadFirst
from support.runs import assert_same_weights

from finetune_app import load_model
from finetune_app.cli.composing import CONF, compose
from finetune_app.config import ModelConfig
from finetune_app.models.build import build_backbone
from finetune_app.models.layout import find_layout
from finetune_app.models.network import Network
from finetune_app.models.probe import probe_model
from finetune_app.runtime.errors import UserError
from finetune_app.thaw.phases import resolve_phases

# Library, name and arguments; then the stages that it should have between stem and head.
FAMILIES = [
    ("timm", "resnet10t", {}, ["layer1", "layer2", "layer3", "layer4"]),
    ("timm", "vit_tiny_patch16_224", {"depth": 4}, [f"blocks.{n}" for n in range(4)]),
    (
        "timm",
        "swin_tiny_patch4_window7_224",
        {"embed_dim": 12, "depths": [1, 1, 2, 1]},
        [f"layers.{n}" for n in range(4)],
    ),
    ("timm", "convnext_atto", {"dims": [8, 8, 16, 16]}, [f"stages.{n}" for n in range(4)]),
    ("timm", "efficientnet_b0", {"drop_rate": 0.2}, [f"blocks.{n}" for n in range(7)]),
    ("timm", "mobilenetv3_small_050", {}, [f"blocks.{n}" for n in range(6)]),
    ("torchvision", "resnet18", {}, ["layer1", "layer2", "layer3", "layer4"]),
    ("torchvision", "vit_b_32", {}, [f"encoder.layers.encoder_layer_{n}" for n in range(12)]),
    ("torchvision", "swin_t", {}, [f"features.{n}" for n in range(1, 8)]),
    ("torchvision", "convnext_tiny", {}, [f"features.{n}" for n in range(1, 8)]),
    ("torchvision", "efficientnet_b0", {}, [f"features.{n}" for n in range(1, 9)]),
    ("torchvision", "mobilenet_v3_small", {}, [f"features.{n}" for n in range(1, 13)]),
]
IDS = [f"{library} {name}" for library, name, _, _ in FAMILIES]
PRESETS = ["gradual", "quick", "lp_ft", "linear_probe", "full", "plateau", "surgical"]


@pytest.fixture(scope="module")
def presets():
    return [compose([f"thaw={name}"]) for name in PRESETS]


@pytest.mark.parametrize(("library", "name", "args", "body"), FAMILIES, ids=IDS)
def test_stages_presets_and_cuts_fit_each_family(presets, library, name, args, body):
    torch.manual_seed(0)
    model = build_backbone(ModelConfig(library, name, pretrained=False, args=args), 3, 32).module
    for buffer_name, buffer in model.named_buffers():
        if "running" in buffer_name:
            buffer.uniform_(0.5, 1.5)
    probe = probe_model(model, 32, 3)
    stages = find_layout(model, probe.calls, {}).stages
    assert [stage.name for stage in stages] == ["stem", *body, "head"]
    names = [name for stage in stages for name in stage.parameters]
    assert sorted(names) == sorted(dict(model.named_parameters()))
    for config in presets:
        assert all(phase.trainable for phase in resolve_phases(config.thaw, config.optim, stages))

    cuts = find_cuts(model, stages, probe)
    assert [cut.frozen_stages for cut in cuts] == list(range(1, len(stages)))
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    trunk = TrunkFactory(model, stages, probe).build(weights, torch.device("cpu"), "fp32")
    network, images = Network(model).eval(), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        expected, activations = model(images), images
        for start, stop in zip([None, *cuts], cuts, strict=False):
            activations = trunk.run(activations, start, stop)
            network.start_from(stop)
            torch.testing.assert_close(network(activations.clone()), expected, atol=1e-4, rtol=1e-3)


SMALL = [index for index, family in enumerate(FAMILIES) if index < 6 or "mobilenet" in family[1]]
SMALL.append(IDS.index("torchvision efficientnet_b0"))


@pytest.mark.parametrize("index", SMALL, ids=IDS.__getitem__)
def test_each_family_trains_sharded_and_loads_again(runs, two_ranks, index):
    library, name, args, _ = FAMILIES[index]
    run = runs.train(
        "run",
        *(f"model={library}", f"model.name={name}", "model._target_=null", "data.image_size=32"),
        *(f"+model.args.{key}={value}" for key, value in args.items()),
        *("model.pretrained=false", "optim.lr=1e-4", "cache.trunk=true"),
        "thaw.phases=[{thaw:[head],steps:1},{thaw:[top:50%],steps:1},{thaw:[all],steps:1}]",
        f"engine={['fsdp1', 'fsdp2'][index % 3 > 0]}",
        f"wrap={['blocks', 'stages', 'size'][index % 3]}",
        f"engine.activation_checkpointing={index % 2 == 0}",
        on=two_ranks,
    )
    assert [event["passed"] for event in run.events("audit")] == [True] * 3
    assert_same_weights(dict(load_model(run.path / "model").state_dict()), run.best_weights())


def test_every_model_option_names_real_timm_weights():
    for path in (CONF / "model").glob("*.yaml"):
        if path.stem not in ("timm", "torchvision"):
            assert compose([f"model={path.stem}"]).model.name in timm.list_pretrained()


def test_the_user_can_name_the_stages(runs):
    stages = "+model.stages={low:[conv,layer1],high:[layer2,layer3],head:[fc]}"
    run = runs.train("run", stages, "thaw.phases=[{thaw:[high,head],steps:4}]")
    moved = run.events("validation")[-1]["moved"]
    assert {name: distance > 0 for name, distance in moved.items()} == {
        "low": False,
        "high": True,
        "head": True,
    }


@pytest.mark.parametrize("library", ["timm", "torchvision"])
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_local_weights_load_under_a_new_head(tmp_path, library, suffix):
    stored = torchvision.models.resnet18(num_classes=3).state_dict()
    path = tmp_path / f"weights{suffix}"
    save_file(stored, path) if suffix == ".safetensors" else torch.save(stored, path)
    config = ModelConfig(library, "resnet18", weights=str(path))
    loaded = build_backbone(config, 3, None).module.state_dict()
    assert [k for k in stored if not stored[k].equal(loaded[k])] == ["fc.weight", "fc.bias"]
    with pytest.raises(UserError, match=r"would start at random:\n  layer1\.2\.conv1"):
        build_backbone(replace(config, name="resnet34"), 3, None)


def test_the_head_is_the_layer_that_runs_last(tmp_path):
    save_file(stored := HeadFirst(3).state_dict(), tmp_path / "model.safetensors")
    config = ModelConfig(_target_="support.nets.HeadFirst", weights=str(tmp_path))
    loaded = build_backbone(config, 3, 8).module.state_dict()
    assert [key for key in stored if not stored[key].equal(loaded[key])] == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ([], 1.5e-3),
        (["model=timm", "model.name=resnet34.a1_in1k"], 1.5e-3),
        (["model.name=vit_tiny_patch16_224"], 1e-4),
        (["model._target_=support.nets.Net"], 1e-4),
        (["model=vit_base", "optim.lr=0.5"], 0.5),
    ],
)
def test_the_default_rate_follows_the_weights(overrides, rate):
    assert compose(overrides).optim["lr"] == rate


def test_a_local_vit_is_resized_to_the_image_size(tmp_path):
    name, args = "vit_tiny_patch16_224", {"depth": 1}
    save_file(timm.create_model(name, **args).state_dict(), tmp_path / "model.safetensors")
    model = build_backbone(
        ModelConfig("timm", name, weights=str(tmp_path), args=args), 3, 64
    ).module
    assert model.pos_embed.shape[1] == 1 + 4 * 4


@pytest.mark.parametrize(
    ("library", "name", "expected"),
    [
        ("timm", "vit_tiny_patch16_224", ((0.5, 0.5, 0.5), "bicubic", 248)),
        ("torchvision", "mobilenet_v2.IMAGENET1K_V1", ((0.485, 0.456, 0.406), "bilinear", 256)),
        ("torchvision", "mobilenet_v2.IMAGENET1K_V2", ((0.485, 0.456, 0.406), "bilinear", 232)),
    ],
)
def test_preprocessing_follows_the_weights(library, name, expected):
    found = build_backbone(ModelConfig(library, name, pretrained=False), 3, None).preprocessing
    assert (found.mean, found.interpolation, found.resize) == expected


def test_weights_that_cannot_be_had_are_an_error(runs):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(runs.folder / "empty")}
    assert runs.launch("run", "model._target_=null", environment=offline) == [1]
    assert "Cannot get the pretrained weights of resnet18.a1_in1k" in runs.output
    assert "model.weights=" in runs.output


class _Trap:
    def __reduce__(self):
        return os.getcwd, ()


def test_a_pickle_that_calls_code_is_not_loaded(tmp_path):
    torch.save(_Trap(), tmp_path / "weights.pth")
    with pytest.raises(UserError, match=r"Cannot read model\.weights"):
        build_backbone(
            ModelConfig("timm", "resnet18", weights=str(tmp_path / "weights.pth")), 3, 32
        )

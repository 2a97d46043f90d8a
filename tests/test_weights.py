"""Weights as people have them: any script's checkpoint, the wrong model's, or a model folder."""

import argparse
import collections
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from omegaconf import OmegaConf
from safetensors.torch import save_file
from support.backbones import build, write
from support.nets import HeadFirst, Net
from support.runs import assert_same_weights

from finetune_app.cli.compose import compose
from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.models.libraries import library_named
from finetune_app.models.origin import model_keys_for_weights

NET = "support.nets.Net"
VIT = {"depth": 1}


def saved(folder, content, **options):
    torch.save(content, folder / "weights.pth", **options)
    return str(folder / "weights.pth")


def differing(stored, backbone):
    loaded = backbone.module.state_dict()
    return [name for name in stored if not stored[name].to(loaded[name].dtype).equal(loaded[name])]


def under(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


class AttributeDict(dict):
    pass


ARGUMENTS = {
    "args": argparse.Namespace(lr=0.1, data=Path("photos")),
    "hyper_parameters": AttributeDict(depth=3, width=5),
    "cfg": OmegaConf.create({"optim": {"betas": [0.9, 0.99]}}),
    "best": np.float64(0.9),
    "history": collections.defaultdict(list, loss=[np.zeros(2)], accuracy=[]),
}
CHECKPOINTS = {
    "plain": lambda w: w,
    "ddp": lambda w: under("module.", w),
    "compiled ddp": lambda w: {"model_state_dict": under("_orig_mod.module.", w)},
    "lightning": lambda w: {"state_dict": under("net.", w) | {"loss_fn.weight": torch.ones(3)}},
    "any attribute": lambda w: {"state_dict": under("student.encoder.", w)},
    "any entry": lambda w: {"mine": w, "epoch": 3, "loss": torch.tensor(0.1)},
    "with arguments": lambda w: {"model": w, "optimizer": {"state": {0: w}}, **ARGUMENTS},
    "beside settings": lambda w: {"model": {"name": "net"}, "net": w},
    "with a decoder": lambda w: w | {"decoder_embed.weight": torch.ones(2)},
    "bf16": lambda w: {name: tensor.bfloat16() for name, tensor in w.items()},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_training_script_s_checkpoint_loads(tmp_path, kind):
    stored = Net(3).state_dict()
    path = saved(tmp_path, CHECKPOINTS[kind](stored))
    backbone = build(tmp_path, ModelConfig(_target_=NET, weights=path))
    expected = CHECKPOINTS["bf16"](stored) if kind == "bf16" else stored
    assert differing(expected, backbone) == ["fc.weight", "fc.bias"]
    assert not backbone.warnings


def test_the_oldest_file_format_loads(tmp_path):
    content = {"model": (stored := Net(3).state_dict()), "args": argparse.Namespace(lr=1)}
    path = saved(tmp_path, content, _use_new_zipfile_serialization=False)
    backbone = build(tmp_path, ModelConfig(_target_=NET, weights=path))
    assert differing(stored, backbone) == ["fc.weight", "fc.bias"]


def test_a_second_model_in_the_file_is_named(tmp_path):
    first, second = Net(3).state_dict(), Net(3).state_dict()
    path = saved(tmp_path, under("model.", first) | under("model_ema.", second))
    backbone = build(tmp_path, ModelConfig(_target_=NET, weights=path))
    assert differing(first, backbone) == ["fc.weight", "fc.bias"]
    assert "model_ema.gain" in backbone.warnings[0]
    saved(tmp_path, {"first": first, "second": second})
    with pytest.raises(UserError, match=r"several sets of weights \(first, second\)"):
        build(tmp_path, ModelConfig(_target_=NET, weights=path))


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_no_code_in_a_pickle_runs(tmp_path):
    mark = tmp_path / "ran"
    content = {"model": Net(3).state_dict(), "args": Call(exec, (f"open({str(mark)!r}, 'w')",))}
    build(tmp_path, config := ModelConfig(_target_=NET, weights=saved(tmp_path, content)))
    for content in (Call(os.mkdir, (str(mark),)), Net(3)):
        saved(tmp_path, content)
        with pytest.raises(UserError, match=r"Cannot read model\.weights.*state_dict"):
            build(tmp_path, config)
    assert not mark.exists()


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04cut short"])
@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_a_file_that_is_no_checkpoint_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=rf"Cannot read model\.weights=.*{name}"):
        build(tmp_path, ModelConfig(_target_=NET, weights=str(tmp_path / name)))


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_missing_and_left_over_weights_are_errors(tmp_path, library):
    stored = torchvision.models.resnet18(num_classes=3).state_dict()
    save_file(stored, path := tmp_path / "weights.safetensors")
    config = ModelConfig(library, "resnet18", weights=str(path))
    assert differing(stored, build(tmp_path, config)) == ["fc.weight", "fc.bias"]

    save_file({k: w for k, w in stored.items() if "layer1.1.conv1" not in k}, path)
    with pytest.raises(UserError, match=r"would start at random:\n  layer1\.1\.conv1"):
        build(tmp_path, config)
    save_file(stored | {"layer1.2.conv1.weight": torch.ones(1)}, path)
    with pytest.raises(UserError, match=r"no place for these weights:\n  layer1\.2\.conv1"):
        build(tmp_path, config)
    build(tmp_path, replace(config, ignore_weights=["layer1.2"]))


def test_the_head_is_the_layer_that_runs_last(tmp_path):
    save_file(stored := HeadFirst(3).state_dict(), tmp_path / "model.safetensors")
    config = ModelConfig(_target_="support.nets.HeadFirst", weights=str(tmp_path))
    assert differing(stored, build(tmp_path, config)) == ["fc.weight", "fc.bias"]


def test_timm_converts_an_original_checkpoint_and_its_size(tmp_path):
    name = "vit_small_patch14_reg4_dinov2"
    stored = timm.create_model(name, img_size=56, **VIT).state_dict()
    stored |= {
        "register_tokens": stored.pop("reg_token"),
        "mask_token": torch.zeros(1, 384),
        "pos_embed": torch.cat([torch.zeros(1, 1, 384), stored["pos_embed"]], 1),
    }
    config = ModelConfig("timm", name, weights=saved(tmp_path, under("module.", stored)), args=VIT)
    model = build(tmp_path, config, (28, 42)).module
    assert model.reg_token.equal(stored["register_tokens"])
    assert model.pos_embed.shape == (1, 2 * 3, 384)


def test_torchvision_s_old_names_load(tmp_path):
    args = {"growth_rate": 4, "block_config": [1, 1], "num_init_features": 8}
    model = torchvision.models.DenseNet(**args)
    stored = model.state_dict()
    old = {
        k.replace("1.norm1", "1.norm.1").replace("conv2", "conv.2"): w for k, w in stored.items()
    }
    assert old.keys() != stored.keys()
    assert library_named("torchvision").convert(model, old).keys() == stored.keys()


def test_weights_for_one_size_only_name_the_size(tmp_path):
    args = {"depth": [1, 1, 1]}
    path = saved(tmp_path, timm.create_model("levit_128s", **args).state_dict())
    with pytest.raises(UserError, match=r"data\.image_size=224"):
        build(tmp_path, ModelConfig("timm", "levit_128s", weights=path, args=args), 128)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("resnet18", 1.5e-3),
        ("resnet18.a1_in1k", 1.5e-3),
        ("timm/resnet18.a1_in1k", 1.5e-3),
        ("hf-hub:timm/resnet18.a1_in1k", 1.5e-3),
        ("resnet18.tv_in1k", 1e-4),
    ],
)
def test_the_rate_does_not_follow_a_name_s_spelling(tmp_path, name, rate):
    assert build(tmp_path, ModelConfig("timm", name), download=False).learning_rate == rate


@pytest.mark.parametrize(("scale", "rate"), [(1, 1e-4), (7, 1.5e-3)])
def test_the_rate_follows_a_local_file_s_weights(tmp_path, scale, rate):
    stored = timm.create_model("resnet10t").state_dict()
    path = saved(tmp_path, {k: w * scale if w.ndim == 4 else w for k, w in stored.items()})
    assert build(tmp_path, ModelConfig("timm", "resnet10t", weights=path)).learning_rate == rate


@pytest.fixture
def deit_folder(tmp_path):
    config = ModelConfig("timm", "deit_tiny_patch16_224", pretrained=False, args=VIT)
    backbone = build(tmp_path, config, 48)
    torch.nn.init.normal_(backbone.module.head.bias)
    return write(tmp_path / "run" / "model", backbone), backbone


@pytest.mark.parametrize("inside", ["", "model", "model/model.safetensors"])
def test_a_model_folder_brings_its_preprocessing(tmp_path, deit_folder, inside):
    path = str(tmp_path / "run" / inside)
    config = ModelConfig("timm", "vit_tiny_patch16_224", weights=path, args=VIT)
    assert build(tmp_path, config, None).preprocessing == deit_folder[1].preprocessing


def test_continuing_keeps_the_rows_of_known_classes(tmp_path, deit_folder):
    folder, first = deit_folder
    second = build(tmp_path, ModelConfig("timm", f"local-dir:{folder}"), None, ["red", "x", "blue"])
    before = first.module(second.probe.images)
    torch.testing.assert_close(second.probe.logits[0, [0, 2]], before[0, [2, 0]])
    assert not second.module.head.weight[1].equal(first.module.head.weight[1])
    assert "green. To keep them, use +experiment=update." in " ".join(second.warnings)


def test_another_architecture_s_folder_is_named(tmp_path, deit_folder):
    with pytest.raises(UserError, match="holds a deit_tiny_patch16_224"):
        build(tmp_path, ModelConfig("timm", "resnet10t", weights=str(deit_folder[0])))


def test_plain_timm_loads_a_model_folder(deit_folder):
    folder, backbone = deit_folder
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    assert_same_weights(model.state_dict(), backbone.module.state_dict())
    assert model.pretrained_cfg["label_names"] == ["blue", "green", "red"]
    assert timm.data.resolve_data_config(model=model)["input_size"] == (3, 48, 48)
    assert json.loads((folder / "config.json").read_text())["task"]["name"] == "single_label"
    modes = {path.stat().st_mode for path in folder.iterdir()}
    assert len(modes) == 1, "the weights are as readable as the config"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ([], "resnet10t"),
        (["model=resnet18"], "resnet18.a1_in1k"),
        (["model.name=resnet18.a1_in1k"], "resnet18.a1_in1k"),
    ],
)
def test_a_model_folder_names_the_model_unless_one_was_typed(tmp_path, typed, expected):
    parent = build(tmp_path, ModelConfig(name="resnet10t", pretrained=False))
    folder = write(tmp_path / "parent", parent)
    request = compose(["+experiment=folder", "data.root=a", f"model.weights={folder}", *typed])
    assert request.with_values(model_keys_for_weights(request.model)).model.name == expected


def test_a_bare_file_of_weights_is_for_the_default_model(tmp_path):
    request = compose([f"model.weights={tmp_path / 'weights.pth'}"])
    assert model_keys_for_weights(request.model)["model.name"] == compose([]).model.name

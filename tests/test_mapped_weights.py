"""No step from building a model to reading its folder holds it in anonymous memory."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.backbones import CLASSES, build, write
from support.runs import assert_same_weights
from torch import nn

from finetune_app import load_model
from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.models.backbone import load_start, save_start
from finetune_app.models.mapped import OnDisk
from finetune_app.models.model_folder import read_model
from finetune_app.models.probe import probe_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Wide(nn.Module):
    """Has a copied layer, a tied weight, and randomness that its state dict leaves out."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv = nn.Conv2d(3, 256, 8, stride=8)
        self.positions = nn.Parameter(torch.randn(256, 256) * 0.02)
        layer = nn.TransformerEncoderLayer(256, 2, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)
        self.encoder.layers[2].linear2.weight = self.encoder.layers[1].linear1.weight
        self.register_buffer("shift", torch.randn(256), persistent=False)
        self.fc = nn.Linear(256, num_classes)

    def forward(self, x):
        x = self.conv(x).flatten(2).transpose(1, 2) @ self.positions
        return self.fc(self.encoder(x + self.shift).mean(1))


WIDE = ModelConfig(_target_=f"{__name__}.Wide")


def anonymous_share(tensors):
    """By the kernel's account of the mappings that they lie in, copies on write included."""
    pattern = r"^(\w+)-(\w+) .*\n(?:.*\n)*?Anonymous: +(\d+) kB"
    mappings = [
        (range(int(start, 16), int(stop, 16)), int(anonymous))
        for start, stop, anonymous in re.findall(
            pattern, Path("/proc/self/smaps").read_text(), re.M
        )
    ]
    tensors = list(tensors)
    dirty = [t for t in tensors if any(t.data_ptr() in span and kb for span, kb in mappings)]
    return sum(t.nbytes for t in dirty) / sum(t.nbytes for t in tensors)


@pytest.mark.parametrize("source", ["random", "bf16 file"])
def test_weights_stay_in_files_from_start_to_folder(tmp_path, source):
    assert anonymous_share(Wide(3).parameters()) == 1
    config = WIDE
    if source == "bf16 file":
        torch.save(Wide(3).bfloat16().state_dict(), tmp_path / "weights.pth")
        config = ModelConfig(_target_=WIDE._target_, weights=str(tmp_path / "weights.pth"))
    built = build(tmp_path, config)
    save_start(tmp_path / "start", built, CLASSES)
    loaded = load_start(tmp_path / "start", config)
    read = read_model(write(tmp_path / "model", loaded), mapped=True)
    for module in (built.module, loaded.module, read.module):
        assert anonymous_share(module.parameters()) < 0.02
        assert_same_weights(module.state_dict(), built.module.state_dict())
        assert module.encoder.layers[2].linear2.weight is module.encoder.layers[1].linear1.weight
    torch.testing.assert_close(loaded.probe.logits, built.probe.logits)
    assert probe_model(read.module, read.preprocessing.input_shape, len(CLASSES)).head == ("fc",)
    assert not list((tmp_path / "scratch").iterdir())


def test_tensors_on_disk_behave_as_any_others(tmp_path):
    def work():
        torch.manual_seed(0)
        first = torch.randn(4, 64, 16, 16).contiguous(memory_format=torch.channels_last)
        first.detach()[0].mul_(2)
        first.data.add_(1)
        return {"first": first, "joined": torch.cat([first, first.double()]).mT.clone()}

    with OnDisk(tmp_path):
        moved = work()
    assert anonymous_share(moved.values()) == 0
    torch.testing.assert_close(moved, work(), rtol=0, atol=0, check_stride=True)


def test_a_damaged_start_is_named(tmp_path):
    save_start(tmp_path, build(tmp_path, WIDE), CLASSES)
    (path := tmp_path / "model.safetensors").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="starting weights"):
        load_start(tmp_path, WIDE)


def _library_config(library, folder):
    if library == "timm":
        return ModelConfig("timm", "test_resnet", pretrained=False)
    if library == "custom":
        return WIDE
    hf = pytest.importorskip("transformers")
    settings = hf.ResNetConfig(embedding_size=8, hidden_sizes=[64, 128], depths=[1, 1])
    hf.ResNetForImageClassification(settings).save_pretrained(folder)
    return ModelConfig("huggingface", str(folder))


@pytest.mark.parametrize("library", ["custom", "timm", "huggingface"])
def test_a_model_stays_as_it_is_when_its_file_is_overwritten(tmp_path, library):
    config = _library_config(library, tmp_path / "published")
    first = build(tmp_path, config)
    folder = write(tmp_path / "model", first)
    loaded = load_model(folder)
    starting = build(tmp_path, replace(config, pretrained=True, weights=str(folder))).module

    file = folder / "model.safetensors"
    for content in (bytes(file.stat().st_size), b""):  # cp first empties the file that it replaces
        file.write_bytes(content)
        for module in (loaded, starting):
            assert_same_weights(module.state_dict(), first.module.state_dict())

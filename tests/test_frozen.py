"""A frozen network gives what its model gives, whatever it folds."""

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from finetune_app.models import frozen
from finetune_app.models.frozen import FrozenNetwork


class _Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.norms = 0
        self.batches = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.norms += func is functional.batch_norm
        if func is functional.conv2d:
            self.batches.add(len(args[0]))
        return func(*args, **(kwargs or {}))


def _with_statistics(model):
    """A new BatchNorm changes nothing, so a wrong fold would not show."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                if tensor is not None:
                    tensor.data.uniform_(0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                if tensor is not None:
                    tensor.data.normal_(0, 0.3)
    return model.eval()


def _norms_left_in_a_faithful_copy(model, side=8):
    images = torch.randn(30, 3, side, side, generator=torch.Generator().manual_seed(1))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    network = FrozenNetwork(model, "fp32")
    actual = network(images.clone())
    with torch.no_grad():
        expected = model(images.clone())
    assert (actual - expected).norm() < 1e-5 * expected.norm()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with _Calls() as calls:
        network(images[:1])
    return calls.norms


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_resnet"),
        lambda: timm.create_model("mobilenetv3_small_050"),
        lambda: timm.create_model("tf_mobilenetv3_small_minimal_100"),  # pads as TensorFlow does
        torchvision.models.shufflenet_v2_x0_5,
    ],
)
def test_every_batchnorm_of_a_usual_network_is_folded(build):
    assert _norms_left_in_a_faithful_copy(_with_statistics(build()), side=32) == 0


class _Odd(nn.Module):
    def __init__(self, run, **norm_options):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)
        self.other = nn.Conv2d(3, 3, 1)
        self.norm = nn.BatchNorm2d(3, **norm_options)
        self.hidden = [self.conv, self.norm]
        self.run = run

    def forward(self, images):
        return self.run(self, images).mean((2, 3))


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda m, x: m.norm(y := m.conv(x)) + y, id="a side branch"),
        pytest.param(lambda m, x: torch.cat([m.norm(y := m.conv(x)), y], 1), id="one in a list"),
        pytest.param(lambda m, x: m.norm(m.conv(x).relu_()), id="a step between, in place"),
        pytest.param(lambda m, x: m.conv(m.norm(m.conv(x))).exp(), id="a convolution used twice"),
        pytest.param(lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x)), id="a norm used twice"),
        pytest.param(lambda m, x: m.norm(m.hidden[0](x)), id="an unregistered convolution"),
        pytest.param(lambda m, x: m.hidden[1](m.conv(x)), id="an unregistered norm"),
        pytest.param(lambda m, x: m.conv(m.norm(x)), id="the norm first"),
    ],
)
def test_what_cannot_be_folded_stays(run):
    assert _norms_left_in_a_faithful_copy(_with_statistics(_Odd(run))) > 0


def _in_order(model, images):
    return model.norm(model.conv(images))


def test_a_norm_without_weights_is_folded():
    assert _norms_left_in_a_faithful_copy(_with_statistics(_Odd(_in_order, affine=False))) == 0


def test_a_users_hook_keeps_seeing_what_it_saw():
    model = _with_statistics(_Odd(_in_order))
    model.norm.register_forward_hook(lambda _, inputs, output: output * 2)
    assert _norms_left_in_a_faithful_copy(model) == 1


def test_a_small_request_does_not_wait_for_folding():
    network = FrozenNetwork(_with_statistics(_Odd(_in_order)), "fp32")
    with _Calls() as calls:
        network(torch.randn(1, 3, 8, 8))
    assert calls.norms == 1


def test_features_come_in_order_from_batches_that_fit_the_cache(monkeypatch):
    monkeypatch.setattr(frozen, "_CPU_BATCH_VALUES", 7 * 3 * 32 * 32 // torch.get_num_threads() + 1)
    model = _with_statistics(timm.create_model("test_resnet"))
    images = torch.randn(30, 3, 32, 32)
    network = FrozenNetwork(model, "fp32")
    network.fold(images)
    with _Calls() as calls:
        logits, features = network.with_features(model.fc, images)
    assert calls.batches == {7, 2}
    with torch.no_grad():
        expected = model.forward_head(model.forward_features(images), pre_logits=True)
        torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(logits, model(images), rtol=1e-4, atol=1e-4)

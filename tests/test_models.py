"""Stages, heads and recipes for the architectures that users bring."""

from dataclasses import replace

import pytest
import timm
import torch
from support.backbones import CLASSES, build, write
from support.runs import assert_same_weights
from torch import nn

from finetune_app import load_model
from finetune_app.cli.compose import CONF, compose
from finetune_app.core.config import ModelConfig
from finetune_app.models.backbone import load_start, save_start
from finetune_app.models.probe import probe_model
from finetune_app.training.phases import describe, select_parameters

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
def test_stages_and_presets_fit_each_family(tmp_path, presets, library, name, args, body):
    config = ModelConfig(library, name, pretrained=False, args=args)
    backbone = build(tmp_path, config)
    stages = backbone.layout.stages
    assert [stage.name for stage in stages] == ["stem", *body, "head"]
    names = [name for stage in stages for name in stage.parameters]
    assert sorted(names) == sorted(dict(backbone.module.named_parameters()))
    for preset in presets:
        assert all(select_parameters(phase.thaw, stages) for phase in preset.thaw.phases)

    save_start(tmp_path, backbone, CLASSES)
    again = load_start(tmp_path, config)
    assert again.layout == backbone.layout
    assert_same_weights(again.module.state_dict(), backbone.module.state_dict())
    torch.testing.assert_close(again.probe.logits, backbone.probe.logits)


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


def test_every_timm_option_names_real_weights():
    models = [compose([f"model={path.stem}"]).model for path in _presets()]
    names = {model.name for model in models if model.library == "timm"} - {"auto"}
    assert names
    assert names <= set(timm.list_pretrained())


def _presets():
    paths = [path for path in (CONF / "model").glob("*.yaml") if path.stem != "default"]
    return [path for path in paths if "\nname:" in path.read_text()]


def test_the_user_can_name_the_stages(runs):
    stages = "+model.stages={low:[conv,layer1],high:[layer2,layer3],head:[fc]}"
    run = runs.train("run", stages, "thaw.phases=[{thaw:[high,head],steps:4}]")
    moved = run.events("validation")[-1]["moved"]
    assert {name: distance > 0 for name, distance in moved.items()} == {
        "low": False,
        "high": True,
        "head": True,
    }


@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224"])
def test_a_random_start_is_the_one_that_the_library_draws(tmp_path, name):
    args = {"depth": 2, "img_size": 32} if "vit" in name else {}
    torch.manual_seed(3)
    expected = timm.create_model(name, num_classes=3, **args).state_dict()
    torch.manual_seed(3)
    backbone = build(tmp_path, ModelConfig("timm", name, pretrained=False, args=args))
    assert_same_weights(backbone.module.state_dict(), expected)


class TwoHeads(nn.Module):
    def __init__(self, num_classes, squash=False):
        super().__init__()
        self.conv, self.body = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)
        self.left, self.right = nn.Linear(4, num_classes), nn.Linear(4, num_classes)
        self.after = nn.Tanh() if squash else nn.Identity()

    def forward(self, x):
        x = self.body(self.conv(x))
        return self.after((self.left(x.mean((2, 3))) + self.right(x.amax((2, 3)))) / 2)


def test_the_head_is_every_classifier(tmp_path):
    torch.save(stored := TwoHeads(3).state_dict(), tmp_path / "weights.pth")
    config = ModelConfig(_target_=f"{__name__}.TwoHeads", weights=str(tmp_path / "weights.pth"))
    backbone = build(tmp_path, config)
    assert backbone.layout.stages[-1].modules == backbone.output_layers == ("left", "right")
    loaded = backbone.module.state_dict()
    new = {name.partition(".")[0] for name in stored if not stored[name].equal(loaded[name])}
    assert new == {"left", "right"}


def test_both_heads_of_a_distilled_deit_are_the_head(tmp_path):
    name = "deit_tiny_distilled_patch16_224"
    backbone = build(tmp_path, ModelConfig("timm", name, pretrained=False, args={"depth": 2}))
    assert sum(backbone.layout.stages[-1].parameters.values()) == 2 * (192 * 3 + 3)
    assert backbone.no_decay == {"pos_embed", "cls_token", "dist_token"}


class Tabled(nn.Module):
    """Has a fixed table, a cache for evaluation mode, and by habit perhaps a frozen layer."""

    def __init__(self, num_classes, habit=False):
        super().__init__()
        self.table = nn.Parameter(torch.ones(4, 1, 1), requires_grad=False)
        self.conv, self.body = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1).requires_grad_(not habit)
        self.fc, self.cache = nn.Linear(4, num_classes), {}

    def forward(self, x):
        self.cache["table"] = self.table * 2
        return self.fc(self.body(self.conv(x) * self.cache["table"]).mean((2, 3)))


@pytest.mark.parametrize(
    ("selector", "thawed"),
    [
        ("all", {"conv.weight", "conv.bias", "fc.weight", "fc.bias"}),
        ("stem", {"conv.weight", "conv.bias"}),
        ("top:100%", set()),
        ("body", set()),
        ("table", {"table"}),
        ("body.*", {"body.weight", "body.bias"}),
    ],
)
def test_only_its_own_name_thaws_what_the_model_fixed(tmp_path, selector, thawed):
    backbone = build(tmp_path, ModelConfig(_target_=f"{__name__}.Tabled", args={"habit": True}))
    assert select_parameters([selector], backbone.layout.stages) == thawed
    (warning,) = backbone.warnings
    assert "body.weight" in warning
    assert "model.thaw_fixed=true" in warning


def test_a_fixed_table_needs_no_warning_and_can_be_overruled(tmp_path):
    backbone = build(tmp_path, config := ModelConfig(_target_=f"{__name__}.Tabled"))
    stages = backbone.layout.stages
    assert not backbone.warnings
    assert describe(select_parameters(["all"], stages), stages) == ["stem", "body", "head"]
    config = replace(config, thaw_fixed=True)
    assert "table" in select_parameters(["all"], build(tmp_path, config).layout.stages)


class Lazy(nn.Sequential):
    def __init__(self, num_classes):
        layers = nn.Conv2d(3, 2, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(num_classes)
        super().__init__(*layers)


def test_lazy_layers_take_their_shapes(tmp_path):
    built = build(tmp_path, config := ModelConfig(_target_=f"{__name__}.Lazy"))
    save_start(tmp_path, built, CLASSES)
    loaded = load_start(tmp_path, config)
    torch.testing.assert_close(loaded.probe.logits, built.probe.logits)
    model = load_model(write(tmp_path / "model", loaded))
    torch.testing.assert_close(model(built.probe.images), built.probe.logits)


def test_the_probe_leaves_no_mark():
    model = Tabled(3)
    assert "table" in probe_model(model, (3, 8, 8), 3).used_parameters
    assert (model.training, model.table.requires_grad, model.cache) == (True, False, {})


def test_the_probe_counts_each_saved_activation_once():
    model = nn.Sequential(
        nn.Conv2d(3, 5, 1), nn.ReLU(), nn.Conv2d(5, 2, 1), nn.Flatten(), nn.Linear(2 * 4 * 6, 3)
    )
    saved = probe_model(model, (3, 4, 6), 3).activation_bytes
    # Each layer keeps its input. The ReLU keeps its output, which the next layer shares.
    channels = {"0": 3, "1": 5, "2": 0, "3": 0, "4": 2, "": 10}
    assert saved == {name: count * 4 * 6 * 4 for name, count in channels.items()}


@pytest.mark.parametrize(
    ("library", "name", "expected"),
    [
        ("timm", "vit_tiny_patch16_224", ((0.5, 0.5, 0.5), "bicubic", 248)),
        ("torchvision", "mobilenet_v2.IMAGENET1K_V1", ((0.485, 0.456, 0.406), "bilinear", 256)),
        ("torchvision", "mobilenet_v2.IMAGENET1K_V2", ((0.485, 0.456, 0.406), "bilinear", 232)),
    ],
)
def test_preprocessing_follows_the_weights(tmp_path, library, name, expected):
    found = build(tmp_path, ModelConfig(library, name, pretrained=False), None).preprocessing
    assert (found.mean, found.interpolation, found.window_size[0]) == expected


def test_weights_that_cannot_be_had_are_an_error(runs):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(runs.folder / "empty")}
    assert runs.launch("run", "model._target_=null", environment=offline) == [1]
    assert "hub cannot be reached for model.safetensors of timm/resnet18.a1_in1k" in runs.output
    assert "model.weights=" in runs.output

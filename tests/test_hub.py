"""Models from a hub on loopback, which counts its requests, and adapters that peft saved."""

import hashlib
import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from support.backbones import build, write

from finetune_app import load_model
from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.models.build import download_weights
from finetune_app.models.origin import model_keys_for_weights

hf = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PINNED = "b" * 40  # the revision that a repository keeps in pinned/


class _Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository, _, name = self.path[1:].partition("/resolve/")
        folder = self.server.root / repository
        revision, _, file_name = name.partition("/")
        is_pinned = revision == PINNED
        file = folder / (f"pinned/{file_name}" if is_pinned else file_name)
        content = file.read_bytes() if name and file.is_file() and not self.server.fault else b""
        self.send_response(self.server.fault or (200 if content else 404))
        if not content and not self.server.fault:
            self.send_header("X-Error-Code", "EntryNotFound" if folder.exists() else "RepoNotFound")
        self.send_header("X-Repo-Commit", PINNED if is_pinned else "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Hub)
    server.root, server.requests, server.fault = tmp_path / "hub", [], None
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # its retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def vit(folder, kind="ViTForImageClassification", **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
    settings = hf.ViTConfig(num_hidden_layers=2, num_attention_heads=2, num_labels=7, **sizes)
    getattr(hf, kind)(settings).save_pretrained(folder, **options)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return getattr(hf, kind).from_pretrained(folder)


def adapt(model, folder, settings=None, base=None):
    """The adapted model's features."""
    settings = settings or peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, modules_to_save=["classifier"]
    )
    tuned = peft.get_peft_model(model, settings).eval()
    for parameter in tuned.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    settings.base_model_name_or_path = base or settings.base_model_name_or_path
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return features(model)


def features(model):
    body = getattr(model, "vit", model)
    return getattr(body, "forward_features", body)(IMAGES)[0].detach()


@pytest.mark.parametrize("kind", ["transformers", "adapter", "timm", "timm by id"])
def test_with_the_weights_in_the_cache_the_hub_is_not_asked(tmp_path, hub, kind):
    config = ModelConfig("huggingface", "own/vit")
    model = vit(hub.root / "own/vit", max_shard_size="8KB")
    (hub.root / "own/vit/README.md").write_text("---\nlicense: mit\n---\n")
    expected = features(model)
    if kind == "adapter":
        expected = adapt(model, hub.root / "own/tuned", base="own/vit")
        config = replace(config, name="own/tuned")
    elif kind.startswith("timm"):
        name = "own/net" if "id" in kind else "timm/test_resnet.r160_in1k"
        model, config = timm.create_model("test_resnet").eval(), ModelConfig("timm", name)
        timm.models._hub.save_for_hf(model, hub.root / name, safe_serialization=True)
        expected = features(model)
    download_weights(config)
    assert hub.requests
    hub.requests.clear()
    download_weights(config)
    backbone = build(tmp_path, config)
    assert (hub.requests, backbone.warnings) == ([], [])
    assert backbone.architecture.licence == ("apache-2.0" if "timm" in kind else "mit")
    torch.testing.assert_close(features(backbone.module), expected)


def test_a_cache_that_another_program_filled_is_enough(tmp_path, hub):
    from huggingface_hub import hf_hub_download

    vit(hub.root / "own/vit")
    for file in (hub.root / "own/vit").iterdir():
        hf_hub_download("own/vit", file.name)
    hub.requests.clear()
    build(tmp_path, ModelConfig("huggingface", "own/vit"))
    assert hub.requests == []


@pytest.mark.parametrize(("library", "name"), [("huggingface", "own/vit"), ("timm", "test_resnet")])
def test_an_outage_is_told_from_a_wrong_name(tmp_path, hub, library, name):
    with pytest.raises(UserError, match="no such model"):
        build(tmp_path, ModelConfig(library, "own/typo"))
    hub.fault = 503
    with pytest.raises(UserError, match=r"hub cannot be reached.*503"):
        build(tmp_path, ModelConfig(library, name))
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match=r"hub cannot be reached.*refused"):
        build(tmp_path, ModelConfig(library, name))


def test_a_hub_cache_that_cannot_be_written_names_its_variable(tmp_path, hub):
    vit(hub.root / "own/vit")
    constants.HF_HUB_CACHE = "/proc/nobody/hub"  # the fixture puts it back
    with pytest.raises(UserError, match="Set HF_HOME"):
        build(tmp_path, ModelConfig("huggingface", "own/vit"))


@pytest.mark.parametrize("name", ["own/vit", "own/adapter"])
def test_what_other_libraries_have_cached_works_offline(tmp_path, hub, name):
    from huggingface_hub import hf_hub_download

    model = vit(hub.root / "own/vit").eval()
    expected = features(model)
    if name == "own/adapter":
        expected = adapt(model, hub.root / name, base="own/vit")
    # The files that from_pretrained fetches, without the image processor or the card.
    for file in (*hub.root.glob("*/*/*.safetensors"), *hub.root.glob("*/*/*config.json")):
        if file.name != "preprocessor_config.json":
            hf_hub_download(f"own/{file.parent.name}", file.name)
    constants.HF_HUB_OFFLINE = True  # the fixture puts it back
    backbone = build(tmp_path, ModelConfig("huggingface", name))
    torch.testing.assert_close(features(backbone.module.eval()), expected, atol=1e-4, rtol=0)
    assert "Found no preprocessor_config.json" in " ".join(backbone.warnings)


ADAPTERS = {
    "lora": lambda: None,
    "dora": lambda: peft.LoraConfig(
        target_modules="all-linear", use_dora=True, use_rslora=True, bias="all"
    ),
    "with norms": lambda: peft.LoraConfig(
        target_modules=["projection"], modules_to_save=["layernorm_after"]
    ),
    "loha": lambda: peft.LoHaConfig(target_modules="all-linear"),
}


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("base", ["ViTForImageClassification", "ViTModel"])
def test_an_adapter_is_merged_into_its_base(tmp_path, kind, base):
    expected = adapt(vit(tmp_path / "base", base), tmp_path / "tuned", ADAPTERS[kind]())
    before = (tmp_path / "base/model.safetensors").read_bytes()
    backbone = build(tmp_path, ModelConfig("huggingface", str(tmp_path / "tuned")))
    assert not backbone.warnings
    ours = features(load_model(write(tmp_path / "model", backbone)))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    assert (tmp_path / "base/model.safetensors").read_bytes() == before


def test_an_adapter_with_old_names_and_a_base_that_has_moved(tmp_path):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    settings = peft.LoraConfig(target_modules=["q_proj"])
    expected = adapt(vit(base), tuned, settings, base="/gone/base")
    stored, file = (
        json.loads((tuned / "adapter_config.json").read_text()),
        tuned / "adapter_model.safetensors",
    )
    (tuned / "adapter_config.json").write_text(json.dumps(stored | {"target_modules": ["query"]}))
    old = {
        name.replace("layers", "encoder.layer").replace("q_proj", "attention.query"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    with pytest.raises(UserError, match=r"not here \(/gone/base\)"):
        build(tmp_path, ModelConfig("huggingface", str(tuned)))
    apart = build(tmp_path, ModelConfig("huggingface", str(base), weights=str(tuned)))
    shutil.copytree(base, tuned, dirs_exist_ok=True)
    beside = build(tmp_path, ModelConfig("huggingface", str(tuned)))
    keys = model_keys_for_weights(ModelConfig(weights=str(tuned)))
    unnamed = build(tmp_path, ModelConfig(*keys.values(), weights=str(tuned)))
    for backbone in (apart, beside, unnamed):
        torch.testing.assert_close(features(backbone.module), expected, atol=1e-4, rtol=0)

    save_file({name.replace("layer.1", "layer.5"): tensor for name, tensor in old.items()}, file)
    with pytest.raises(UserError, match="no place for the adapter's weights"):
        build(tmp_path, ModelConfig("huggingface", str(tuned)))


def test_an_adapter_of_a_timm_model(tmp_path):
    model = timm.create_model("test_vit", img_size=32)
    timm.models._hub.save_for_hf(model, tmp_path / "base", safe_serialization=True)
    settings = peft.LoraConfig(target_modules=["qkv"], modules_to_save=["head"])
    expected = adapt(model, tmp_path / "tuned", settings)
    config = ModelConfig("timm", str(tmp_path / "base"), weights=str(tmp_path / "tuned"))
    torch.testing.assert_close(
        features(build(tmp_path, config).module), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("named", ["adapter", "base", "timm base"])
def test_an_adapter_gets_the_revision_of_its_base_that_it_pins(tmp_path, hub, named):
    repository, tuned = hub.root / "own/base", tmp_path / "tuned"
    for folder in (repository, repository / "pinned"):
        model = _save_timm(folder, "test_vit", img_size=32) if "timm" in named else vit(folder)
    layers = ["qkv"] if "timm" in named else ["q_proj"]
    settings = peft.LoraConfig(target_modules=layers, revision=PINNED)
    expected = adapt(model, tuned, settings, base="own/base")
    config = {
        "adapter": ModelConfig("huggingface", str(tuned)),
        "base": ModelConfig("huggingface", "own/base", weights=str(tuned)),
        "timm base": ModelConfig("timm", "hf-hub:own/base", weights=str(tuned)),
    }[named]
    merged = features(build(tmp_path, config).module)
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=0)


def _save_timm(folder, name="test_resnet", **args):
    """Its config.json says apache-2.0, as the architecture's default weights do."""
    model = timm.create_model(name, **args)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return model


def _state_licence(folder, licence):
    (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")


def test_the_licence_is_that_of_the_local_weights_that_were_used(tmp_path):
    def licence(*keys, weights=None):
        config = ModelConfig(*map(str, keys), weights=weights and str(weights))
        return build(tmp_path, config).architecture.licence

    free, restricted, net = tmp_path / "free", tmp_path / "restricted", tmp_path / "net"
    vit(free)
    vit(restricted)
    _save_timm(net)
    _state_licence(free, "mit")
    assert licence("huggingface", free) == "mit"
    assert licence("huggingface", free, weights=restricted) is None
    for folder in (restricted, net):
        _state_licence(folder, "cc-by-nc-4.0")
    for weights in (restricted, restricted / "model.safetensors"):
        assert licence("huggingface", free, weights=weights) == "cc-by-nc-4.0"
    stray = shutil.copy(restricted / "model.safetensors", free / "other.safetensors")
    assert licence("huggingface", free, weights=stray) is None
    assert licence("timm", f"local-dir:{net}") == "cc-by-nc-4.0"
    earlier = write(tmp_path / "earlier", build(tmp_path, ModelConfig("timm", str(net))))
    assert licence("timm", "test_resnet", weights=earlier) == "cc-by-nc-4.0"


def test_an_upload_does_not_get_the_licence_of_its_architecture(tmp_path, hub):
    from huggingface_hub import hf_hub_download

    for name in ("own/net", "own/cached", "own/silent"):
        _save_timm(hub.root / name)
    for name in ("own/net", "own/cached"):
        _state_licence(hub.root / name, "cc-by-nc-4.0")
    hf_hub_download("own/cached", "model.safetensors")  # as timm does, without the card
    stored = json.loads((hub.root / "own/silent/config.json").read_text())
    del stored["pretrained_cfg"]["license"]
    (hub.root / "own/silent/config.json").write_text(json.dumps(stored))
    for name, expected in {
        "own/net": "cc-by-nc-4.0",
        "own/cached": None,
        "own/silent": None,
    }.items():
        assert build(tmp_path, ModelConfig("timm", name)).architecture.licence == expected


@pytest.mark.parametrize(("stated", "expected"), [("mit", "mit"), ("cc-by-nc-4.0", None)])
def test_an_adapter_under_another_licence_than_its_base_leaves_none(
    tmp_path, hub, stated, expected
):
    adapt(vit(hub.root / "own/vit"), hub.root / "own/tuned", base="own/vit")
    _state_licence(hub.root / "own/vit", "mit")
    _state_licence(hub.root / "own/tuned", stated)
    assert build(tmp_path, ModelConfig("huggingface", "own/tuned")).architecture.licence == expected

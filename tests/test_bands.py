"""Images with any number of bands, from the file to the exported model."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from support.backbones import CLASSES, build, write
from support.commands import command
from support.datasets import load_folder
from support.nets import Net
from support.runs import assert_same_weights

from finetune_app import load_model, predict
from finetune_app.core.config import ModelConfig
from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import decode
from finetune_app.data.images.formats import UnreadableImage
from finetune_app.data.images.levels import count_bands
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.models.backbone import load_start, save_start

LEVELS = np.random.default_rng(0).integers(0, 256, (32, 32, 13), np.uint8)
PICTURES = Preprocessing(32, crop_pct=1.0)
GREY = {"photometric": "minisblack"}


def taking(count, **options):
    return replace(PICTURES, bands=tuple(range(1, count + 1)), band_count=count, **options)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def by_pillow(*arrays, kind="TIFF"):
    first, *others = map(Image.fromarray, arrays)
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=others)
    return file.getvalue()


def with_overview(values):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(values, planarconfig="contig", **GREY)
        writer.write(values[::2, ::2], planarconfig="contig", subfiletype=1, **GREY)
    return file.getvalue()


WRITERS = {
    "side by side": lambda a: tiff(a, planarconfig="contig", compression="lzw", **GREY),
    "planes": lambda a: tiff(a.transpose(2, 0, 1), planarconfig="separate", byteorder=">", **GREY),
    "tiles": lambda a: tiff(a, planarconfig="contig", tile=(16, 16), compression="zstd", **GREY),
    "big": lambda a: tiff(a, planarconfig="contig", bigtiff=True, **GREY),
    "pages": lambda a: by_pillow(*a.transpose(2, 0, 1)),
    "imagej": lambda a: tiff(a.transpose(2, 0, 1), imagej=True),
    "ome": lambda a: tiff(a.transpose(2, 0, 1), ome=True, **GREY),
    "a page for each row": lambda a: tiff(a, **GREY),
    "named axes": lambda a: tiff(a.transpose(1, 2, 0), metadata={"axes": "XCY"}, **GREY),
    "imagej under one page": lambda a: tiff(a.transpose(2, 0, 1), imagej=True, truncate=True),
    "with an overview": with_overview,
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("count", [2, 3, 13])
def test_every_layout_gives_the_same_bands(kind, count):
    content = WRITERS[kind](LEVELS[..., :count].astype(np.uint16) * 257)
    assert count_bands(content) == count
    assert np.array_equal(decode(content, taking(count)), LEVELS[..., :count])
    with pytest.raises(UnreadableImage, match=f"has {count} band"):
        decode(content, PICTURES)
    with pytest.raises(UnreadableImage, match="takes files of 12"):
        decode(content, replace(taking(2), band_count=12))


def test_bands_are_picked_in_order_with_their_own_ranges_and_without_gaps():
    values = LEVELS[..., :3] * np.array([1.0, 0.01, 100])
    values[0, 0] = -9999
    content = tiff(values, photometric="rgb", extratags=[(42113, "s", 0, "-9999", True)])
    ranges = ((-25500, 25500), (0, 2.55))
    pixels = decode(content, replace(PICTURES, bands=(3, 2), value_range=ranges))
    assert pixels[0, 0].tolist() == [0, 0]
    assert np.array_equal(pixels[1:, :, 1], LEVELS[1:, :, 1])
    assert np.abs(pixels[1:, :, 0] - (127.5 + LEVELS[1:, :, 2] / 2)).max() <= 0.51
    one = decode(by_pillow(*LEVELS.transpose(2, 0, 1)), replace(PICTURES, bands=(5,)))
    assert np.array_equal(one, LEVELS[..., [4, 4, 4]])


@pytest.mark.parametrize("extra", ["unassalpha", "assocalpha", "unspecified", "PNG"])
def test_infrared_is_data_whatever_it_is_called(extra):
    tile = LEVELS[..., :4] // np.uint8([1, 1, 1, 8])
    if extra == "PNG":
        content = by_pillow(tile, kind="PNG")
    else:
        content = tiff(tile, photometric="rgb", extrasamples=[extra])
    assert count_bands(content) == 4
    assert np.array_equal(decode(content, taking(4)), tile)
    if extra in ("unassalpha", "unspecified"):
        assert np.array_equal(decode(content, PICTURES), tile[..., :3])


@pytest.mark.parametrize("kind", ["TIFF", "PNG"])
def test_transparency_is_no_band(kind):
    cut_out, even, drawing = (LEVELS[..., :4].copy() for _ in range(3))
    cut_out[:10, :, 3], cut_out[12:, :, 3], even[..., 3], drawing[4:] = 0, 255, 128, 0
    faded, thin = np.minimum(cut_out, 254), cut_out.copy()
    thin[..., 3], thin[8:11, :, 3] = 0, [[60], [200], [60]]
    for pixels in (cut_out, even, drawing, faded, thin):
        assert count_bands(by_pillow(pixels, kind=kind)) == 0


def test_a_damaged_tiff_is_unreadable_and_nothing_else():
    whole, random, refused = WRITERS["side by side"](LEVELS), np.random.default_rng(0), 0
    for _ in range(200):
        content = bytearray(whole)
        content[random.integers(4, 260)] = random.integers(256)
        try:
            assert decode(bytes(content), taking(13)).shape == LEVELS.shape
        except UnreadableImage:
            refused += 1
    assert refused > 20


def tiles(root, count=10, size=16):
    """Bands of very different brightness. Only the faint band 11 tells the classes apart."""
    random = np.random.default_rng(0)
    for name, level in (("dry", 0), ("wet", 60)):
        (root / name).mkdir(parents=True)
        for number in range(count):
            values = random.integers(500, 9000, (size, size, 13), np.uint16)
            values[..., 10] = level + random.integers(0, 40, (size, size))
            (root / name / f"{number}.tif").write_bytes(WRITERS["side by side"](values))
    return root


@pytest.mark.slow
def test_one_band_of_13_is_learned_resumed_and_exported(runs):
    root = tiles(runs.folder / "tiles", 24)
    words = f"data.root={root}", "thaw.phases=[{thaw:[all],steps:40}]"
    runs.train("run", *words, "run.max_steps=5")
    run = runs.train("run", *words, report=True)
    assert run.summary["validation"]["accuracy"] >= 0.9
    stored = json.loads((run.path / "model/config.json").read_text())["preprocessing"]
    assert (stored["input_size"], stored["value_range"][10]) == ([13, 16, 16], [0, 99])
    assert "| 11 | 0 | 99 |" in (run.path / "model/README.md").read_text()
    assert "jitter: 0.0" in (run.path / "config.yaml").read_text()
    assert "all 13 bands" in (run.path / "report.html").read_text()
    command("explain", run.path, root / "wet/0.tif", "--output", runs.folder / "heat")

    onnxruntime = pytest.importorskip("onnxruntime")
    command("export", run.path, "--output", file := runs.folder / "model.onnx")
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    stated = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    files, (black, white) = sorted(root.glob("*/1.tif")), np.array(stated["value_range"]).T
    values = np.stack([tifffile.imread(path) for path in files])[..., np.array(stated["bands"]) - 1]
    shades = (255 * (values - black) / (white - black)).clip(0, 255).round() / 255
    inputs = ((shades - stated["mean"]) / stated["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    theirs = torch.tensor(session.run(None, {"images": inputs})[0]).softmax(1).max(1)
    ours = predict(load_model(run.path), files)
    assert [row["label"] for row in ours] == ["dry", "wet"]
    assert theirs.indices.tolist() == [0, 1]
    assert [row["confidence"] for row in ours] == pytest.approx(theirs.values.tolist(), abs=1e-3)


def test_three_bands_are_no_picture_for_an_end_to_end_file(runs):
    pytest.importorskip("onnxruntime")
    root, file = tiles(runs.folder / "tiles", 6), runs.folder / "model.onnx"
    run = runs.train("run", f"data.root={root}", "data.bands=[3,2,1]", "run.max_steps=1")
    refusal = command("export", run.path, "--end-to-end", "--output", file, status=1)
    assert "takes bands" in refusal.err
    assert not file.exists()


def test_a_run_goes_on_with_the_bands_of_its_starting_weights(runs):
    words = f"data.root={tiles(runs.folder / 'tiles')}", "thaw.phases=[{thaw:[head],steps:1}]"
    first = runs.train("first", *words, "data.bands=[11,2]")
    second = runs.train("second", *words, f"model.weights={first.path}")
    assert load_model(second.path).preprocess(runs.folder / "tiles/dry/0.tif").shape == (2, 16, 16)


def test_only_a_band_that_follows_the_labels_is_strengthened(tmp_path):
    root, bands = tiles(tmp_path / "tiles", 20), list(range(1, 14))
    given = replace(PICTURES, image_size=16, bands=tuple(bands))
    dataset = load_folder(root, given=given, bands=bands)
    chosen = dataset.preprocessing
    assert np.flatnonzero(np.array(chosen.std) != given.std).tolist() == [10]
    inputs = chosen.centre_view(dataset.images.read(np.arange(40)))[:, 10]
    assert (inputs.mean().item(), inputs.std().item()) == pytest.approx((0, 13), abs=0.7)
    assert load_folder(root, given=chosen, bands=bands).preprocessing == chosen
    plain = replace(given, bands=(1, 2, 3, 4, 5))
    assert load_folder(root, given=plain, bands=[1, 2, 3, 4, 5]).preprocessing.std == plain.std


def test_bands_that_do_not_fit_are_named(tmp_path):
    root = tiles(tmp_path / "tiles", 3)
    for options, message in (
        ({"bands": [14]}, "band 14, and the images have 13"),
        ({"bands": [1, 2], "mean": [0.1, 0.2, 0.3]}, "each of 2 channels"),
        ({"bands": [1], "value_range": [[0, 1], [0, 2]]}, "2 pairs"),
    ):
        with pytest.raises(UserError, match=message):
            load_folder(root, **options)
    (root / "dry/0.tif").write_bytes(WRITERS["pages"](LEVELS[..., :12]))
    with pytest.raises(UserError, match=r"dry/0\.tif: has 12 band"):
        load_folder(root, bands=list(range(1, 14)))
    assert len(load_folder(root, bands=[3, 2, 1]).source) == 6


def _rgb_weights(folder, library):
    if library == "huggingface":
        hf = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32, "patch_size": 8}
        hf.ViTModel(
            hf.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
        ).save_pretrained(folder / "rgb")
        return ModelConfig(library, str(folder / "rgb"))
    config = {
        "timm": ModelConfig("timm", "test_resnet"),
        "torchvision": ModelConfig("torchvision", "squeezenet1_1"),
        "custom": ModelConfig(_target_=f"{Net.__module__}.Net"),
    }[library]
    random = build(folder, replace(config, pretrained=False))
    return replace(config, weights=str(write(folder / "rgb", random)))


@pytest.mark.parametrize("library", ["timm", "torchvision", "huggingface", "custom"])
@torch.no_grad()
def test_the_first_layer_repeats_its_filters_and_is_stored(tmp_path, library):
    config, bands = _rgb_weights(tmp_path, library), range(1, 7)
    torch.manual_seed(0)
    rgb = build(tmp_path, config)
    wide = build(tmp_path, config, bands=bands)
    head = {k: w for k, w in rgb.module.state_dict().items() if k.startswith(rgb.probe.head)}
    wide.module.load_state_dict(head, strict=False)
    images = torch.randn(2, 3, 32, 32)
    twice, expected = images.repeat(1, 2, 1, 1), rgb.module(images)
    save_start(tmp_path / "start", wide, CLASSES)
    folder = write(tmp_path / "model", wide)
    again = build(tmp_path, replace(config, weights=str(folder)), bands=bands)
    for module in (load_start(tmp_path / "start", config).module, load_model(folder), again.module):
        torch.testing.assert_close(module(twice), expected, atol=1e-4, rtol=1e-4)
    if library == "timm":
        plain = timm.create_model(f"local-dir:{folder}", pretrained=True)
        assert_same_weights(plain.state_dict(), wide.module.state_dict())

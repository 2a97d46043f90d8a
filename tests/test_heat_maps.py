"""Heat maps, on images whose class is a coloured patch at a known place."""

import csv
import io

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch.nn import functional

from finetune_app.core.errors import UserError
from finetune_app.data.images.decode import decode
from finetune_app.data.images.preprocessing import Preprocessing
from finetune_app.extras.review.heat import explain_images, relevance
from finetune_app.extras.review.pictures import over_original
from finetune_app.inference.predictor import Predictor
from finetune_app.tasks.registry import new_task

CLASSES = ["red", "green", "blue"]
WIDTH, HEIGHT, PATCH = 120, 72, 24
FITS = [Preprocessing(48, crop_mode=mode) for mode in ("center", "squash", "border")]
SMALL = {
    "resnet": ("test_resnet", {}),
    "vit": ("vit_tiny_patch16_224", {"img_size": 48, "patch_size": 8, "depth": 2, "embed_dim": 48}),
}


def _patched(random, colour):
    """The patch is where every fit sees it."""
    pixels = random.integers(60, 190, (HEIGHT, WIDTH, 3), dtype=np.uint8)
    left, top = random.integers(30, 90 - PATCH), random.integers(6, 66 - PATCH)
    pixels[top : top + PATCH, left : left + PATCH] = np.eye(3)[colour] * 215 + 20
    return Image.fromarray(pixels), left, top


def _inputs(image, preprocessing):
    return preprocessing.centre_view(torch.tensor(decode(image, preprocessing))[None])[0]


@pytest.fixture(scope="module", params=SMALL)
def trained(request):
    torch.manual_seed(0)
    random, colours = np.random.default_rng(0), torch.arange(180) // 3 % 3
    images = [_inputs(_patched(random, c)[0], FITS[n % 3]) for n, c in enumerate(colours)]
    name, arguments = SMALL[request.param]
    module, images = timm.create_model(name, num_classes=3, **arguments), torch.stack(images)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3)
    for batch in torch.randint(len(images), (60, 16)):
        optimizer.zero_grad()
        functional.cross_entropy(module(images[batch]), colours[batch]).backward()
        optimizer.step()
    return module.eval()


def _explain(module, preprocessing, inputs, output, label=None):
    predictor = Predictor(module, new_task("single_label", CLASSES), preprocessing)
    unreadable = explain_images(predictor, inputs, label, output, listing := io.StringIO())
    return list(csv.DictReader(io.StringIO(listing.getvalue()))), unreadable


@pytest.mark.parametrize("preprocessing", FITS, ids=lambda fit: fit.fit)
def test_the_peak_is_on_the_patch(trained, preprocessing, tmp_path):
    random, corners = np.random.default_rng(1), []
    for number in range(10):
        image, *corner = _patched(random, number % 3)
        image.save(tmp_path / f"{number}.png")
        corners.append(corner)
    rows, _ = _explain(trained, preprocessing, [tmp_path], tmp_path / "heat")
    peaks = np.array([[int(row["peak_x"]), int(row["peak_y"])] for row in rows])
    assert ((peaks >= corners) & (peaks < np.add(corners, PATCH))).all(1).sum() >= 9
    for row, (x, y) in zip(rows, peaks, strict=True):
        picture = np.asarray(Image.open(row["heat_map"])).astype(int)
        assert picture.shape == (HEIGHT, WIDTH, 3)
        assert picture[y, x, 0] > 200  # brighter than any grey that the photo is given


def test_each_label_lights_up_its_own_patch(trained, tmp_path):
    pixels = np.random.default_rng(2).integers(60, 190, (HEIGHT, WIDTH, 3), dtype=np.uint8)
    pixels[24:48, 20:44], pixels[24:48, 76:100] = (235, 20, 20), (20, 20, 235)
    Image.fromarray(pixels).save(photo := tmp_path / "two.png")
    for label, left in (("red", 20), ("blue", 76)):
        [row], _ = _explain(trained, FITS[1], [photo], tmp_path / "heat", label)
        assert left <= int(row["peak_x"]) < left + PATCH
    with pytest.raises(UserError, match="Nearest: blue"):
        _explain(trained, FITS[1], [photo], tmp_path / "heat", "bleu")


def test_no_picture_replaces_an_input_or_another_picture(trained, tmp_path):
    for name in ("a.png", "a.jpg", "a-heat.png"):
        _patched(np.random.default_rng(0), 0)[0].save(tmp_path / name)
    (tmp_path / "broken.png").write_text("no image")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    rows, unreadable = _explain(trained, FITS[0], [tmp_path], tmp_path)
    assert (len({row["heat_map"] for row in rows}), unreadable) == (3, 1)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("preprocessing", FITS, ids=lambda fit: fit.fit)
def test_heat_lands_on_the_pixels_that_it_came_from(preprocessing):
    image, left, top = _patched(np.random.default_rng(3), 0)
    inputs = _inputs(image, preprocessing)
    placed = over_original((inputs[0] - inputs[1] > 3).float(), image.size, preprocessing)
    rows, columns = np.nonzero(placed > 0.5)
    middle = np.array([left, top]) + (PATCH - 1) / 2
    np.testing.assert_allclose([columns.mean(), rows.mean()], middle, atol=1.5)
    assert (placed[:, 0] < 0).all()  # every fit here cuts off a margin


def _dinov2():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 16}
    config = transformers.Dinov2WithRegistersConfig(image_size=64, **sizes)
    return transformers.Dinov2WithRegistersForImageClassification(config)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.VisionTransformer(64, 16, 1, 2, 16, 16),
        lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [4, 4]),
        lambda: timm.create_model("test_convnext"),
        _dinov2,
    ],
    ids=["torchvision vit", "torchvision swin", "timm convnext", "transformers dinov2"],
)
def test_layers_keep_their_places_in_every_library(build):
    torch.manual_seed(0)
    module, image = build().eval(), torch.full((3, 64, 64), 2.0)
    for parameter in module.parameters():
        if not parameter.any():  # torchvision starts its head at zero
            parameter.data.normal_(std=0.02)
    image[:, 16:32, 48:] = torch.randn(3, 16, 16) * 3

    def score(outputs):
        return getattr(outputs, "logits", outputs)[:, 0]

    row, column = divmod(int(relevance(module, image, score)[0].argmax()), 64)
    assert (row // 16, column // 16) == (1, 3)

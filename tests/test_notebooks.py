"""What a notebook holds goes into every function, and gives what the same files give."""

import html
import io
import re
import shutil
from pathlib import Path

import datasets
import nbclient
import nbformat
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support.commands import command
from support.photos import make_photos
from support.runs import REPOSITORY, Runs
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision import transforms
from torchvision.datasets import FakeData, ImageFolder
from torchvision.io import decode_image

import finetune_app
from finetune_app.cli.compose import compose
from finetune_app.cli.from_python import _data_keys
from finetune_app.core.world import World
from finetune_app.data.samples import SPLITS
from finetune_app.data.sources import open_source


@pytest.fixture(scope="module")
def run(tmp_path_factory, photos):
    return Runs(tmp_path_factory.mktemp("notebook"), photos).train("run")


@pytest.fixture(scope="module")
def model(run):
    return finetune_app.load_model(run.path)


@pytest.fixture
def paths(photos):
    return sorted(photos.glob("val/*/*"))


def _names(paths):
    return [path.parent.name for path in paths]


def _tensors(paths):
    return torch.stack([decode_image(str(path)) for path in paths])


def _contents(paths):
    return [path.read_bytes() for path in paths]


def _image_folder(paths):
    normalise = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.1)])
    return ImageFolder(paths[0].parents[1], normalise)


def _huggingface(paths, images):
    """Reversed twice, so that its rows are not in the order in which they are stored."""
    classes = datasets.ClassLabel(names=["red", "green", "blue"])
    features = datasets.Features({"img": datasets.Image(), "colour": classes})
    dataset = datasets.Dataset.from_dict(
        {"img": images[::-1], "colour": _names(paths)[::-1]}, features
    )
    return dataset.select(reversed(range(len(paths))))


class _Pairs(torch.utils.data.Dataset):
    classes = ("red", "green", "blue")

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return Image.open(path), torch.tensor(self.classes.index(path.parent.name))


class _Copying(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return self.transform(image.copy()), label


LABELLED = {
    "ImageFolder": _image_folder,
    "loader": lambda paths: DataLoader(_image_folder(paths), shuffle=True),
    "sampled": lambda paths: DataLoader(
        _Pairs(paths * 2), batch_size=4, sampler=SubsetRandomSampler(range(len(paths)))
    ),
    "subclass": lambda paths: _Copying(paths[0].parents[1]),
    "frame of labels": lambda paths: (_tensors(paths), pd.DataFrame({"label": _names(paths)})),
    "parts": lambda paths: ConcatDataset(
        [Subset(_image_folder(paths), range(4)), Subset(_Pairs(paths), range(4, len(paths)))]
    ),
    "linked Dataset": lambda paths: _huggingface(paths, list(map(str, paths))),
    "embedded Dataset": lambda paths: _huggingface(paths, _contents(paths)),
    "pairs": lambda paths: list(zip(map(Image.open, paths), _names(paths), strict=True)),
    "tensors": lambda paths: (_tensors(paths), _names(paths)),
    "columns": lambda paths: {"image": _contents(paths), "label": _names(paths)},
    "open files": lambda paths: pd.DataFrame(
        {"image": map(io.BytesIO, _contents(paths)), "label": _names(paths)}
    ),
    "Parquet": lambda paths: pa.table(
        {"image": [{"bytes": None, "path": str(path)} for path in paths], "label": _names(paths)}
    ),
    "column of paths": lambda paths: pd.Series(paths, index=range(50, 50 + len(paths))),
}
UNLABELLED = {
    **{
        name: form
        for name, form in LABELLED.items()
        if name not in ("pairs", "tensors", "frame of labels")
    },
    "stack": _tensors,
    "TensorDataset": lambda paths: TensorDataset(_tensors(paths)),
    "bytes": lambda paths: list(map(bytearray, _contents(paths))),
    "files": lambda paths: (io.BytesIO(content) for content in _contents(paths)),
    "column": lambda paths: _huggingface(paths, _contents(paths))["img"],
}


@pytest.mark.parametrize("form", UNLABELLED)
def test_any_form_is_predicted_as_its_files_are(model, paths, form):
    expected = finetune_app.predict(model, paths, probabilities=True)
    assert finetune_app.predict(model, UNLABELLED[form](paths), probabilities=True) == expected
    features = finetune_app.embed(model, UNLABELLED[form](paths))
    np.testing.assert_array_equal(features, finetune_app.embed(model, paths))


def test_one_image_may_be_an_upload(model, paths):
    expected = finetune_app.predict(model, paths[0])
    row = _huggingface(paths, _contents(paths))[0]
    written = io.BytesIO()
    written.write(paths[0].read_bytes())
    with paths[0].open("rb") as file:
        for image in (file, written, written.getvalue(), _tensors(paths)[0], row):
            assert finetune_app.predict(model, image) == expected


@pytest.mark.parametrize("form", LABELLED)
def test_any_form_is_scored_and_learned_as_its_folders_are(model, paths, form, tmp_path):
    data = LABELLED[form](paths)
    expected = finetune_app.evaluate(model, paths[0].parents[1])
    scores = finetune_app.evaluate(model, data)
    assert scores["confusion_matrix"] == expected["confusion_matrix"]
    assert scores["loss"] == pytest.approx(expected["loss"])

    words = [f"{key}={value}" for key, value in _data_keys(data, tmp_path).items()]
    source = open_source(compose(words), World())
    learned = {_pixels(source.path(index)): source.label(index) for index in range(len(source))}
    assert learned == {_pixels(path): path.parent.name for path in paths}


def _pixels(path):
    return Image.open(path).tobytes()


def test_a_dataset_dict_keeps_its_splits(paths, tmp_path):
    whole = _huggingface(paths, _contents(paths))
    parts = {"train": whole.select(range(1, 13)), "test": whole.select([0])}
    keys = _data_keys(datasets.DatasetDict(parts), tmp_path)
    source = open_source(compose([f"{key}={value}" for key, value in keys.items()]), World())
    [tested] = np.flatnonzero(source.splits == SPLITS.index("test"))
    assert _pixels(source.path(tested)) == _pixels(paths[0])


@pytest.mark.parametrize(
    "wrong",
    [
        None,
        7,
        object(),
        b"text",
        io.StringIO("text"),
        {"image": 1},
        [[1, 2, 3]],
        (torch.zeros(3, 3, 8, 8), [0, 1]),
        torch.zeros(0),
        datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(),
        datasets.Dataset.from_dict({"text": ["no image"]}),
    ],
    ids=lambda wrong: type(wrong).__name__,
)
def test_anything_else_is_a_short_value_error(model, wrong, tmp_path):
    def train(_model, data):
        keys = _data_keys(data, tmp_path)
        open_source(compose([f"{key}={value}" for key, value in keys.items()]), World())

    for function in (finetune_app.predict, finetune_app.embed, finetune_app.evaluate, train):
        with pytest.raises(ValueError, match=r"(?s)\A.{10,600}\Z"):
            function(model, wrong)


@pytest.mark.slow
def test_a_zip_and_a_torchvision_data_set_train(runs, photos):
    words = [w for w in runs.overrides(None) if not w.startswith(("data=", "data.root"))]
    words += ["+experiment=folder", "run.max_steps=1"]
    archive = shutil.make_archive(runs.folder / "photos", "zip", photos)
    result = finetune_app.train(archive, folder=runs.folder / "zip", overrides=words)
    assert result.summary["validation"]["samples"] == 13
    generated = FakeData(30, (3, 16, 16), 2, transforms.ToTensor())
    result = finetune_app.train(generated, folder=runs.folder / "generated", overrides=words)
    assert len(finetune_app.predict(result, generated)) == 30


def test_explain_draws_what_the_command_draws(run, model, paths, tmp_path):
    listing = command("explain", run.path, *paths[:2], "--output", tmp_path / "command").out
    expected = pd.read_csv(io.StringIO(listing))
    from_files = finetune_app.explain(model, paths[:2], tmp_path / "function")
    from_memory = finetune_app.explain(run.path, _tensors(paths[:2]))
    for row, *maps in zip(expected.itertuples(), from_files, from_memory, strict=True):
        assert _pixels(maps[0]["heat_map"]) == _pixels(row.heat_map)
        for heat in maps:
            assert (heat["label"], heat["peak_x"]) == (row.label, row.peak_x)
            assert heat["picture"].tobytes() == _pixels(row.heat_map)


def test_suggest_picks_what_the_command_picks(run, model, tmp_path):
    pool = make_photos(tmp_path / "pool", {"red": 6, "blue": 6}, seed=9)
    command("suggest", run.path, pool, "--count", 4, "--output", tmp_path / "command.csv")
    files = pd.Series(sorted(pool.glob("*/*")))
    picks = finetune_app.suggest(model, files, tmp_path / "function.csv", count=4)
    assert picks.path.tolist() == pd.read_csv(tmp_path / "command.csv").path.tolist()
    assert (tmp_path / "function.html").exists()
    with pytest.raises(ValueError, match="pass their paths"):
        finetune_app.suggest(model, _tensors(files), tmp_path / "memory.csv")


@pytest.mark.slow
def test_the_example_notebook_runs_in_a_kernel(runs):
    notebook = nbformat.read(REPOSITORY / "examples/from_dataframe_to_onnx.ipynb", as_version=4)
    [parameters] = (cell for cell in notebook.cells if cell.metadata.get("tags"))
    words = [w for w in runs.overrides(None) if not w.startswith(("data=", "data.root"))]
    parameters.source = f"minutes = None\noverrides = {[*words, '+experiment=folder']}"
    resources = {"metadata": {"path": runs.folder}}
    nbclient.NotebookClient(notebook, timeout=600, resources=resources).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    [folder] = Path(runs.folder, "runs").iterdir()
    frame = next(output.data["text/html"] for output in outputs if "data" in output)
    shown = html.unescape(re.search('srcdoc="([^"]*)"', frame)[1])
    assert shown == (folder / "report.html").read_text("utf-8")
    assert re.search(r"ONNX says (\d), and predict said \1\.", outputs[-1].text)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)

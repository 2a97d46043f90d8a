"""torchvision's real loading code, on small archives in its formats from a loopback server."""

import hashlib
import pickle
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from support.photos import make_photos, picture
from support.ranks import free_port

from finetune_app.core.config import Config, DataConfig
from finetune_app.core.errors import UserError
from finetune_app.core.world import World
from finetune_app.data.sources import open_source

CIFAR = "torchvision.datasets.CIFAR10"


@pytest.fixture
def server(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.downloads += (
                "Method" not in self.headers
            )  # torchvision first looks for redirects
            super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.downloads = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def _md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def _publish(folder, server):
    archive = Path(shutil.make_archive(folder, "gztar", folder.parent, folder.name))
    archive = archive.rename(folder.with_suffix(".tgz"))
    return f"http://127.0.0.1:{server.server_port}/{archive.name}", _md5(archive)


def _train(runs, experiment, **options):
    choices = (f"+experiment={experiment}", "data=torchvision", "data.root=null", "run.max_steps=2")
    return runs.train("run", *choices, **options)


def test_cifar10_downloads_once_for_two_ranks(runs, server, two_ranks):
    folder = runs.folder / "cifar-10-batches-py"
    folder.mkdir()
    for name, count in (("data_batch_1", 30), ("test_batch", 7)):
        images = [np.array(picture([count, i], i % 3, (32, 32))) for i in range(count)]
        data = np.stack(images).transpose(0, 3, 1, 2).reshape(count, -1)
        batch = {"data": data, "labels": [i % 3 for i in range(count)]}
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["ship", "cat", "dog"]}))
    url, md5 = _publish(folder, server)
    meta = {"filename": "batches.meta", "key": "label_names", "md5": _md5(folder / "batches.meta")}
    patches = [
        (f"{CIFAR}.url", url),
        (f"{CIFAR}.tgz_md5", md5),
        (f"{CIFAR}.train_list", [["data_batch_1", _md5(folder / "data_batch_1")]]),
        (f"{CIFAR}.test_list", [["test_batch", _md5(folder / "test_batch")]]),
        (f"{CIFAR}.meta", meta),
    ]
    summary = _train(runs, "cifar10", on=two_ranks, patches=patches).summary
    assert server.downloads == 1
    assert summary["classes"] == ["cat", "dog", "ship"]
    assert (summary["train_samples"], summary["validation"]["samples"]) == (27, 3)
    assert [scores["samples"] for scores in summary["test"]["per_class"].values()] == [2, 2, 3]


def test_imagenette_keeps_its_own_validation_split(runs, server):
    folder = runs.folder / "imagenette2-320"
    for split, count in (("train", 8), ("val", 2)):
        for tint, synset in enumerate(["n01440764", "n03888257"]):
            (folder / split / synset).mkdir(parents=True)
            for index in range(count):
                picture([count, tint, index], tint).save(folder / split / synset / f"{index}.JPEG")
    patches = [("torchvision.datasets.Imagenette._ARCHIVES", {"320px": _publish(folder, server)})]
    summary = _train(runs, "imagenette", patches=patches).summary
    assert server.downloads == 1
    assert summary["classes"] == ["parachute", "tench"]
    assert (summary["train_samples"], summary["validation"]["samples"]) == (16, 4)


def test_a_failed_download_says_what_to_do(runs):
    patches = [(f"{CIFAR}.url", f"http://127.0.0.1:{free_port()}/cifar.tar.gz")]
    with pytest.raises(UserError, match=r"(?s)Cannot load torchvision's CIFAR10.*data\.root"):
        _train(runs, "cifar10", patches=patches)


def _open(name, root):
    return open_source(Config(data=DataConfig("torchvision", str(root), name)), World())


def test_caltech_has_its_class_names(tmp_path):
    for label in ("accordion", "yin_yang", "BACKGROUND_Google"):
        (folder := tmp_path / "caltech101/101_ObjectCategories" / label).mkdir(parents=True)
        picture(0).save(folder / "image_0001.jpg")
    assert _open("Caltech101", tmp_path).classes == ["accordion", "yin_yang"]


@pytest.mark.parametrize("labels", [np.array([[7], [3]]), torch.tensor([[7], [3]]), [[7], [3]]])
def test_labels_may_be_a_column_vector(tmp_path, monkeypatch, labels):
    class Medical(list):
        def __init__(self, root):
            super().__init__((picture(0), label) for label in labels)

    monkeypatch.setattr("torchvision.datasets.FakeData", Medical)
    source = _open("FakeData", tmp_path)
    assert [source.label(0), source.label(1)] == ["7", "3"]


def test_country211_keeps_its_valid_split(tmp_path):
    for split, count in (("train", 3), ("valid", 2), ("test", 1)):
        make_photos(tmp_path / "country211" / split, {"AD": count, "ZW": count})
    assert list(np.bincount(_open("Country211", tmp_path).splits)) == [6, 4, 2]

"""What a notebook holds, as the DataFrame that `frames.py` reads: data sets, pairs and columns."""

import copy
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from finetune_app.core.errors import UserError, as_user_error
from finetune_app.data.images.arrays import is_picture
from finetune_app.data.samples import MAX_IMAGES, check_limit


def is_table(data: Any) -> bool:
    """Whether it has rows of its own, unlike an image or a plain list of images."""
    if isinstance(data, Mapping):
        return not is_picture(data)
    kinds = pd.DataFrame | pd.Series | Dataset | DataLoader
    return isinstance(data, kinds) or hasattr(data, "to_pandas") or _is_huggingface(data)


def as_frame(data: Any) -> pd.DataFrame:
    """Images stay as they are: paths, encoded files, Pillow images, arrays or tensors."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        return data.to_frame("image")
    if _is_huggingface(data):
        from finetune_app.data.sources import huggingface

        return huggingface.as_frame(data)
    if hasattr(data, "to_pandas"):  # polars and Arrow
        return as_frame(data.to_pandas())
    if isinstance(data, DataLoader):
        return pd.DataFrame(_rows_of_dataset(data.dataset, _indices_of(data)))
    if isinstance(data, Dataset):
        return pd.DataFrame(_rows_of_dataset(data))
    if isinstance(data, tuple) and len(data) == 2 and _are_columns(data):
        images, labels = data
        if isinstance(labels, pd.DataFrame):
            return labels.reset_index(drop=True).assign(image=_cells(images))
        data = {"image": images, "label": labels}
    if isinstance(data, Mapping) and _are_columns(data.values()):
        return pd.DataFrame({name: _cells(column) for name, column in data.items()})
    if isinstance(data, Mapping):  # one row of a data set
        data = [data]
    if isinstance(data, list | tuple) or (isinstance(data, np.ndarray) and data.ndim == 1):
        return pd.DataFrame([_as_row(item) for item in data])
    raise UserError(
        "Pass a folder, a zip, a label file, a DataFrame, a data set or (images, labels), "
        f"not {_describe(data)}."
    )


def _is_huggingface(data: Any) -> bool:
    datasets = sys.modules.get("datasets")  # which is loaded, if the caller has one of its objects
    names = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return any(isinstance(data, getattr(datasets, name, ())) for name in names)


def _are_columns(columns: Iterable[Any]) -> bool:
    lengths = set()
    for column in columns:
        is_scalar = isinstance(column, str | bytes) or getattr(column, "ndim", 1) == 0
        if is_scalar or not isinstance(column, Sized):
            return False
        lengths.add(len(column))
    if len(lengths) > 1:
        raise UserError(f"The images and labels differ in number: {sorted(lengths)}.")
    return bool(lengths)


def _cells(column: Iterable[Any]) -> pd.Series:
    """pandas would take a stack of images for further dimensions."""
    return pd.Series(list(column), dtype=object)


def _as_row(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Mapping) and not is_picture(item):
        return item
    if not isinstance(item, tuple | list):
        return {"image": item}
    if len(item) not in (1, 2):
        raise UserError(f"An item is an image, or an image and its label, not {len(item)} things.")
    return dict(zip(("image", "label"), item, strict=False))


def _indices_of(loader: DataLoader[Any]) -> list[int] | None:
    """A sampler may set a split apart. None where it only shuffles or weighs all of the items."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    draws_from_all = isinstance(sampler, RandomSampler | WeightedRandomSampler | DistributedSampler)
    if draws_from_all or isinstance(loader.dataset, IterableDataset):
        return None
    draws = chain.from_iterable(loader.batch_sampler) if loader.batch_sampler else sampler
    return sorted({int(index) for index in draws})


def _rows_of_dataset(dataset: Any, indices: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """Without torchvision's transforms: the model brings its own, and would normalise twice."""
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise UserError("A data set without a length may never end. Pass list(dataset).")
    if indices is None:
        check_limit(len(dataset), MAX_IMAGES, "images")
        indices = range(len(dataset))
    if isinstance(dataset, Subset):
        return _rows_of_dataset(dataset.dataset, [dataset.indices[index] for index in indices])
    if isinstance(dataset, ConcatDataset):
        rows = [row for part in dataset.datasets for row in _rows_of_dataset(part)]
        return [rows[index] for index in indices]

    from torchvision.datasets import ImageFolder, VisionDataset

    from finetune_app.data.sources.torchvision import class_names

    plain: Any = copy.copy(dataset)
    if isinstance(dataset, VisionDataset):
        plain.transform = lambda image: image
        plain.transforms = None
    if isinstance(dataset, ImageFolder) and type(dataset).__getitem__ is ImageFolder.__getitem__:
        plain.loader = os.path.abspath  # its files need no copy
    with as_user_error(f"Cannot read an item of the {type(dataset).__name__}", Exception):
        rows = [dict(_as_row(plain[index])) for index in indices]

    # A target_transform gives other numbers than those that the names go by.
    names = [] if getattr(dataset, "target_transform", None) else class_names(dataset)
    for row in rows:
        label = row.get("label")
        if isinstance(label, torch.Tensor) and label.ndim == 0:
            label = label.item()
        if isinstance(label, int | np.integer) and 0 <= label < len(names):
            row["label"] = names[label]
    return rows


def _describe(data: Any) -> str:
    if isinstance(data, np.ndarray | torch.Tensor):
        return "images without labels"
    return type(data).__name__

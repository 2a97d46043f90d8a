"""A zip archive in the place of a folder of images.

Training reads each image many times, so it unpacks the archive into the cache. Any other command
lists a temporary copy, so that a folder's rules hold, and then reads from the archive itself, under
a path such as `photos.zip/cats/1.jpg`.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from finetune_app.core.cache import key_of
from finetune_app.core.errors import UserError, first_line
from finetune_app.data.images.formats import ZIP_ERRORS
from finetune_app.data.samples import Source
from finetune_app.data.sources.folders import split_of
from finetune_app.data.sources.walk import subfolders


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def listed(path: Path, list_folder: Callable[[Path], Source], unwrap: bool = False) -> Source:
    """What `list_folder` gives for the path, or for an archive as if it were unpacked there."""
    if not is_archive(path):
        return list_folder(path)
    with TemporaryDirectory() as scratch:
        whole = unpacked(path, Path(scratch))
        source = list_folder(unwrapped(whole) if unwrap else whole)
    warnings = [warning.replace(str(whole), str(path)) for warning in source.warnings]
    return replace(source, root=path / source.root.relative_to(whole), warnings=warnings)


def unwrapped(folder: Path) -> Path:
    """Below the one folder that is often packed around the class folders."""
    while True:
        inner = subfolders(folder)
        if len(inner) != 1 or split_of(inner[0]) or not subfolders(folder / inner[0]):
            return folder
        folder /= inner[0]


def unpacked(archive: Path, cache: Path) -> Path:
    try:
        with ZipFile(archive) as file:
            members = [(info.filename, info.file_size, info.CRC) for info in file.infolist()]
            folder = cache / "archives" / key_of(members)
            if not folder.exists():
                _unpack(file, folder)
    except ZIP_ERRORS as error:
        raise UserError(f"Cannot unpack {archive}: {first_line(error)}") from error
    return folder


def _unpack(file: ZipFile, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    size = sum(info.file_size for info in file.infolist())
    if size > shutil.disk_usage(folder.parent).free:
        raise UserError(f"{file.filename} holds {size / 1e9:.1f} GB, more than cache.dir has free.")
    with TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        whole = Path(scratch, "whole")
        whole.mkdir()
        file.extractall(whole)
        try:
            whole.rename(folder)
        except OSError:
            if not folder.exists():  # else another run has just done the same
                raise

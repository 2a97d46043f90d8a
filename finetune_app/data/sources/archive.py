"""A zip archive of class folders, unpacked once into the cache."""

import shutil
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from finetune_app.data.layout import split_of
from finetune_app.data.walk import subfolders
from finetune_app.runtime.cache import key_of
from finetune_app.runtime.errors import UserError, first_line


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def unpacked(archive: Path, cache: Path) -> Path:
    """The folder that stands for the archive, below the one that is often packed around all."""
    try:
        with ZipFile(archive) as file:
            members = [
                (member.filename, member.file_size, member.CRC) for member in file.infolist()
            ]
            folder = cache / "archives" / key_of(members)
            if not folder.exists():
                _unpack(file, folder)
    except (BadZipFile, RuntimeError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot unpack {archive}: {first_line(error)}") from error
    while len(inner := subfolders(folder)) == 1 and not split_of(inner[0]):
        folder /= inner[0]
    return folder


def _unpack(file: ZipFile, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    size = sum(member.file_size for member in file.infolist())
    if size > shutil.disk_usage(folder.parent).free:
        raise UserError(f"{file.filename} holds {size / 1e9:.1f} GB, more than cache.dir has free.")
    with TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        (whole := Path(scratch, "whole")).mkdir()
        file.extractall(whole)
        try:
            whole.rename(folder)
        except OSError:
            if not folder.exists():  # else another run has just done the same
                raise

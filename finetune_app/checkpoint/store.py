"""The checkpoint folders of a run: published by a rename, verified before use, then pruned."""

import json
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

from finetune_app.runtime.errors import UserError, listing
from finetune_app.runtime.files import flush_to_disk, read_record, to_json, write_record

MANIFEST = "state.json"


class CheckpointStore:
    """For rank 0 alone."""

    def __init__(self, root: Path, keep: int = 1) -> None:
        self._root, self._keep = root, keep

    def published(self) -> list[Path]:
        """Newest first."""
        return sorted(self._root.glob("step-" + "[0-9]" * 9), reverse=True)

    def scratch(self) -> Path:
        for leftover in self._root.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return self._root / f".partial-{uuid.uuid4().hex[:8]}"

    def publish(self, scratch: Path, step: int, record: dict[str, Any]) -> None:
        record = record | {"files": {path.name: _checksum(path) for path in scratch.iterdir()}}
        write_record(scratch / MANIFEST, record | {"checksum": _record_checksum(record)})
        flush_to_disk(scratch)
        scratch.rename(self._root / f"step-{step:09d}")
        flush_to_disk(self._root)
        for old in self.published()[self._keep :]:
            # Renamed first, so that a kill cannot leave half of it looking like a checkpoint.
            shutil.rmtree(old.rename(old.with_name(f".partial-{old.name}")), ignore_errors=True)

    def newest_sound(self) -> tuple[Path | None, dict[Path, str]]:
        """The checkpoint to resume from, and what is wrong with each newer one."""
        damaged: dict[Path, str] = {}
        for folder in self.published():
            problem = _damage(folder)
            if not problem:
                return folder, damaged
            damaged[folder] = problem
        if damaged:
            problems = listing(f"{folder}: {problem}" for folder, problem in damaged.items())
            raise UserError(
                f"Every checkpoint is damaged:{problems}\nRestore one from a backup, or start "
                "again in another run.dir."
            )
        return None, damaged


def set_aside(folder: Path) -> None:
    """Free a damaged checkpoint's name, without deleting what might be recovered."""
    folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:4]}"))


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _record_checksum(record: dict[str, Any]) -> int:
    covered = {key: record[key] for key in record if key not in ("format_version", "checksum")}
    return zlib.crc32(to_json(covered).encode())


def _damage(folder: Path) -> str | None:
    try:
        record = json.loads((folder / MANIFEST).read_bytes())
        checksum = record["checksum"]
    except (OSError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    read_record(folder / MANIFEST)  # a newer format is no damage, and must not be passed over
    if checksum != _record_checksum(record):
        return f"{MANIFEST} has changed"
    for name, expected in record["files"].items():
        if not (folder / name).is_file() or _checksum(folder / name) != expected:
            return f"{name} is missing or has changed"
    return None

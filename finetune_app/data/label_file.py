"""Match the rows of a label file with the images under `data.root`."""

import os
from pathlib import Path, PurePosixPath

from finetune_app.config import DataConfig
from finetune_app.data.label_table import Row, read_label_table
from finetune_app.data.samples import SPLIT_NAMES, TRAIN, Listing, Sample, normalized
from finetune_app.data.walk import Walker
from finetune_app.runtime.errors import UserError, listing


def list_label_file(labels: Path, root: Path, config: DataConfig) -> Listing:
    rows = read_label_table(labels, config)
    found, walker = Listing(), Walker(ignoring=labels)
    images = [path.relative_to(root).as_posix() for path in walker.images(root) if path.exists()]
    by_ending: dict[str, list[str]] = {}
    for image in images:
        for ending in _endings(image):
            for spelling in {ending, ending.removesuffix(PurePosixPath(ending).suffix)}:
                by_ending.setdefault(spelling, []).append(image)

    first_rows: dict[str, tuple[Row, Sample]] = {}
    conflicts = []
    for row in rows:
        name = _locate(row, root, by_ending)
        if name is None:
            found.missing.append(f"{row.file} (line {row.line})")
            continue
        sample = Sample(name, normalized(row.label), _split(row))
        first_row, first = first_rows.setdefault(name, (row, sample))
        if sample != first:
            conflicts.append(
                f"{name}: '{first.label}' in {first.split} on line {first_row.line}, "
                f"'{sample.label}' in {sample.split} on line {row.line}"
            )
    if conflicts:
        raise UserError(f"{labels} gives files conflicting labels or splits:{listing(conflicts)}")

    found.samples = [first_rows[name][1] for name in sorted(first_rows)]
    if repeats := len(rows) - len(found.samples) - len(found.missing):
        found.warnings.append(f"{repeats} row(s) of {labels} repeat an earlier one and count once.")
    if unlisted := [image for image in images if image not in first_rows]:
        found.warnings.append(
            f"Left out {len(unlisted)} image(s) that {labels} does not list, such as {unlisted[0]}."
        )
    found.warnings += walker.warnings()
    return found


def _endings(path: str) -> list[str]:
    """`A/b.jpg` -> `a/b.jpg`, `b.jpg`."""
    parts = PurePosixPath(normalized(path).casefold()).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _locate(row: Row, root: Path, by_ending: dict[str, list[str]]) -> str | None:
    written = row.file.replace("\\", "/")
    if os.path.isfile(root / written):
        path, base = root.absolute() / written, root.absolute()
        if not path.is_relative_to(base):  # `..` leaves a linked root through its target
            base = root.resolve()
        return Path(os.path.relpath(path, base)).as_posix()
    for dropped, ending in enumerate(_endings(written)):
        matches = by_ending.get(ending, [])
        # Folders that the row names above `data.root` may go, but it must then name a whole path.
        whole = [match for match in matches if match.count("/") == ending.count("/")]
        matches = whole if whole or dropped else matches
        if len(matches) > 1:
            raise UserError(
                f"'{row.file}' on line {row.line} could be {' or '.join(matches[:3])}. Write its "
                "whole path from data.root, with the extension."
            )
        if matches:
            return matches[0]
    return None


def _split(row: Row) -> str:
    if row.split is None:
        return TRAIN
    if row.split.lower() not in SPLIT_NAMES:
        raise UserError(
            f"The split on line {row.line} is '{row.split}', not train, val or test. Correct it, "
            "or set data.split_column to the right column or to none."
        )
    return SPLIT_NAMES[row.split.lower()]

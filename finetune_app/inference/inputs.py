"""The image files behind the paths that a command was given."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from finetune_app.data.walk import Walker
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError, listing


def find_images(inputs: Sequence[Path]) -> tuple[Iterator[Path], int]:
    """The files and their number. Folders are walked twice, so that no list of all is held."""
    if missing := [str(path) for path in inputs if not path.exists()]:
        raise UserError(f"These do not exist:{listing(missing)}")
    walker = Walker()
    count = sum(1 for _ in _images(inputs, walker))
    for warning in walker.warnings():
        terminal.say(f"Warning: {warning}", stderr=True)
    if not count:
        raise UserError(f"Found no images in {', '.join(map(str, inputs))}.")
    return _images(inputs, Walker()), count


def _images(inputs: Iterable[Path], walker: Walker) -> Iterator[Path]:
    for path in inputs:
        yield from walker.images(path) if path.is_dir() else [path]

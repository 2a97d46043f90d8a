"""The image files behind the paths that a command was given."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from finetune_app.data.folder import list_images
from finetune_app.runtime import terminal
from finetune_app.runtime.errors import UserError, listing


def find_images(inputs: Sequence[Path]) -> tuple[Iterator[Path], int]:
    """The files and their number. A folder's masks are left out, as in training."""
    if missing := [str(path) for path in inputs if not path.exists()]:
        raise UserError(f"These do not exist:{listing(missing)}")
    found = list(map(list_images, inputs))
    for source in found:
        for warning in source.warnings:
            terminal.say(f"Warning: {warning}", stderr=True)
    if not (total := sum(map(len, found))):
        raise UserError(f"Found no images in {', '.join(map(str, inputs))}.")
    return (source.path(index) for source in found for index in range(len(source))), total

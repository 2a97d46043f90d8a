"""What every data source produces."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image

TRAIN, VALIDATION, TEST = SPLITS = "train", "validation", "test"

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@dataclass(frozen=True, slots=True)
class Sample:
    name: str  # for a file, its path from `data.root`
    label: str
    split: str


@dataclass
class Listing:
    samples: list[Sample] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    listing: Listing
    load: Callable[[int], bytes | Image.Image]  # by position in the listing; called from threads
    stamp: str  # changes whenever an image may have


def normalized(name: str) -> str:
    """macOS spells accented letters in two code points, and other systems in one."""
    return unicodedata.normalize("NFC", name)

"""What identifies a data set, by content, so that moving or copying it does not make it another."""

import hashlib
import json
import os
from collections.abc import Iterable

import numpy as np

from finetune_app.data.samples import MAX_IMAGES, VALIDATION, Source
from finetune_app.data.split import FOLD
from finetune_app.data.store import content_digest

# Each image's name leads to its split, its label and a digest of its content.
Fingerprint = dict[str, list[str]]

# A large set has an entry for each split in place of each image, under a name that no file has.
_WHOLE_SPLIT = "/"
# The images whose content stands for a set that is decoded lazily.
_SAMPLED = 64


def whole_split(split: str, count: int, labels: str, content: str) -> Fingerprint:
    return {_WHOLE_SPLIT + split: [split, labels, content, str(count)]}


def hexdigest(parts: Iterable[np.ndarray | object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part).encode())
    return digest.hexdigest()[:16]


def split_digest(fingerprint: Fingerprint, split: str) -> str:
    """Equal for two runs when that split holds the same images with the same labels.

    A run with folds validates on all of them.
    """
    names = (split, FOLD) if split == VALIDATION else split
    return hexdigest(sorted(own[1:] for own in fingerprint.values() if own[0].startswith(names)))


def content_text(digest: int) -> str:
    return digest.to_bytes(8, signed=True).hex()


def sampled_digests(source: Source) -> list[int]:
    return list(source.survey(source.spread_sample(_SAMPLED), content_digest).values())


def listing_of(source: Source) -> dict[str, str]:
    """Digests of a whole source, with the images that a run leaves unused."""
    sizes = np.zeros(0) if source.sizes is None else source.sizes
    return _as_listed(source) | {"contents": hexdigest([sizes, sampled_digests(source)])}


def _as_listed(source: Source) -> dict[str, str]:
    """The part that takes no reading of images."""
    groups = source.groups.codes if source.groups else None
    return {
        "number": str(len(source)),
        "labels": hexdigest([source.classes, source.targets]),
        "splits or groups": hexdigest([source.splits, groups]),
        "stamp": hexdigest([source.stamp, source.rows]),
    }


def changes_since(before: Fingerprint, listing: dict[str, str], source: Source) -> list[str]:
    """What has changed in a finished run's images. Files are read only if they were touched."""
    if _as_listed(source).items() <= listing.items():
        return []
    is_large = any(name.startswith(_WHOLE_SPLIT) for name in before)
    unused = int(listing.get("number", MAX_IMAGES)) - len(before)
    if not is_large and (changes := _changed_images(before, source, unused)):
        return changes
    now = listing_of(source)
    changed = [key for key in listing if key != "stamp" and listing[key] != now[key]]
    return [f"the {key} of the images" for key in changed[:1]]


def _changed_images(before: Fingerprint, source: Source, unused: int) -> list[str]:
    """`unused` images were there all along, and are in no fingerprint."""
    numbers = {source.name(index): index for index in range(len(source))}
    kept = {name: index for name, index in numbers.items() if name in before}
    contents = source.survey(list(kept.values()), content_digest, os.cpu_count() or 1)
    now = {
        name: [before[name][0], source.label(index), content_text(contents.get(index, 0))]
        for name, index in kept.items()
    }
    if len(source) - len(kept) > unused:
        now |= {name: [] for name in numbers if name not in before}
    return differences(before, now)


def differences(before: Fingerprint, now: Fingerprint) -> list[str]:
    if any(name.startswith(_WHOLE_SPLIT) for name in (*list(before)[:1], *list(now)[:1])):
        return _split_differences(before, now)
    kept = [name for name in now if name in before]
    changes = {
        "added": [name for name in now if name not in before],
        "removed": [name for name in before if name not in now],
        "relabelled": [name for name in kept if before[name][1] != now[name][1]],
        "changed": [name for name in kept if before[name][2] != now[name][2]],
        "in another split": [name for name in kept if before[name][0] != now[name][0]],
    }
    return [
        f"{len(names)} image(s) {what}: {', '.join(names[:3])}{', ...' if len(names) > 3 else ''}"
        for what, names in changes.items()
        if names
    ]


def _split_differences(before: Fingerprint, now: Fingerprint) -> list[str]:
    if before.keys() != now.keys():
        return ["the number of images"]
    found = []
    for name, (split, labels, content, count) in now.items():
        _, old_labels, old_content, old_count = before[name]
        if count != old_count:
            found.append(f"the {split} split had {old_count} images, and has {count}")
        elif (labels, content) != (old_labels, old_content):
            found.append(
                f"the {split} split has other {'labels' if labels != old_labels else 'images'}"
            )
    return found

"""What identifies a data set. It goes by content, so a moved or copied set is still the same."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np

from finetune_app.core.errors import counted
from finetune_app.core.hardware import cores_per_rank
from finetune_app.core.world import World
from finetune_app.data.samples import MAX_IMAGES, VALIDATION, Source
from finetune_app.data.split import FOLD, Splits
from finetune_app.data.store import Checks, content_digest

# Maps each image's name to [split, label, content digest]. A large set has an entry for each split
# instead: [split, digest of the labels, digest of the contents, number of images].
Fingerprint = dict[str, list[str]]

_SPLIT = 0
_LABEL = 1
_CONTENT = 2
# Starts the name of a whole split's entry, and of no image.
_SPLIT_PREFIX = "/"
# So many images stand for the content of a set that is decoded lazily.
_SAMPLED_IMAGES = 64
_MAX_IMAGES_NAMED = 3


def fingerprint_images(source: Source, splits: Splits, checks: Checks) -> Fingerprint:
    fingerprint = {}
    for split, indices in splits.items():
        for index in indices.tolist():
            content = _as_hex(int(checks.content_digests[index]))
            fingerprint[source.name(index)] = [split, source.label(index), content]
    return fingerprint


def fingerprint_splits(source: Source, splits: Splits, checks: Checks | None) -> Fingerprint:
    """Without a full pass, the files' sizes and a sample of their digests stand for the content."""
    if checks:
        contents = checks.content_digests
        sample = []
    else:
        contents = source.rows if source.sizes is None else source.sizes
        sample = sampled_digests(source)
    fingerprint = {}
    for split, indices in splits.items():
        labels = hexdigest([source.classes, source.targets[indices]])
        content = hexdigest([contents[indices], sample])
        fingerprint[_SPLIT_PREFIX + split] = [split, labels, content, str(len(indices))]
        sample = []  # it counts for the first split alone
    return fingerprint


def split_digest(fingerprint: Fingerprint, split: str) -> str:
    """Equal for two runs when that split holds the same images with the same labels."""
    # A run with folds validates on all of them.
    prefixes = (split, FOLD) if split == VALIDATION else (split,)
    entries = [entry for entry in fingerprint.values() if entry[_SPLIT].startswith(prefixes)]
    return hexdigest(sorted(entry[_LABEL:] for entry in entries))


def differences(before: Fingerprint, now: Fingerprint) -> list[str]:
    """A phrase for each kind of change."""
    if _is_by_split(before) or _is_by_split(now):
        return _split_differences(before, now)
    kept = [name for name in now if name in before]

    def differing(field: int) -> list[str]:
        return [name for name in kept if before[name][field] != now[name][field]]

    changes = {
        "added": [name for name in now if name not in before],
        "removed": [name for name in before if name not in now],
        "relabelled": differing(_LABEL),
        "changed": differing(_CONTENT),
        "in another split": differing(_SPLIT),
    }
    phrases = []
    for change, names in changes.items():
        if not names:
            continue
        examples = ", ".join(names[:_MAX_IMAGES_NAMED])
        if len(names) > _MAX_IMAGES_NAMED:
            examples += ", ..."
        phrases.append(f"{counted(len(names), 'image')} {change}: {examples}")
    return phrases


def listing_of(source: Source) -> dict[str, str]:
    """Digests of a whole source. Unlike a fingerprint, they cover images that a run left unused."""
    sizes = np.zeros(0) if source.sizes is None else source.sizes
    return _listing_without_contents(source) | {
        "contents": hexdigest([sizes, sampled_digests(source)])
    }


def changes_since(before: Fingerprint, listing: dict[str, str], source: Source) -> list[str]:
    """What has changed in a finished run's images. Files are read only if they were touched."""
    if _listing_without_contents(source).items() <= listing.items():
        return []
    if not _is_by_split(before):
        # A run that stored no listing may have left any number of images unused.
        unused_count = int(listing.get("number", MAX_IMAGES)) - len(before)
        if changes := _changed_images(before, source, unused_count):
            return changes
    now = listing_of(source)
    for key in listing:
        if key != "stamp" and listing[key] != now[key]:
            return [f"the {key} of the images"]
    return []


def sampled_digests(source: Source) -> list[int]:
    sample = source.fixed_sample(_SAMPLED_IMAGES)
    return list(source.survey(sample, content_digest).values())


def hexdigest(parts: Iterable[object]) -> str:
    """Each part is an array, or anything that JSON can hold."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part).encode())
    return digest.hexdigest()[:16]


def _as_hex(digest: int) -> str:
    return digest.to_bytes(8, signed=True).hex()


def _is_by_split(fingerprint: Fingerprint) -> bool:
    """Whether it has an entry for each split. All entries are of one kind, so the first tells."""
    return next(iter(fingerprint), "").startswith(_SPLIT_PREFIX)


def _listing_without_contents(source: Source) -> dict[str, str]:
    groups = source.groups.codes if source.groups else None
    return {
        "number": str(len(source)),
        "labels": hexdigest([source.classes, source.targets]),
        "splits or groups": hexdigest([source.splits, groups]),
        "stamp": hexdigest([source.stamp, source.rows]),
    }


def _changed_images(before: Fingerprint, source: Source, unused_count: int) -> list[str]:
    """`unused_count` images were there all along, and are in no fingerprint."""
    index_of = {source.name(index): index for index in range(len(source))}
    kept = {name: index for name, index in index_of.items() if name in before}
    digests = source.survey(list(kept.values()), content_digest, cores_per_rank(World()))
    now = {}
    for name, index in kept.items():
        now[name] = [before[name][_SPLIT], source.label(index), _as_hex(digests.get(index, 0))]
    if len(source) - len(kept) > unused_count:
        now |= {name: [] for name in index_of if name not in before}
    return differences(before, now)


def _split_differences(before: Fingerprint, now: Fingerprint) -> list[str]:
    if before.keys() != now.keys():
        return ["the number of images"]
    phrases = []
    for name, (split, labels, content, count) in now.items():
        _, old_labels, old_content, old_count = before[name]
        if count != old_count:
            phrases.append(f"the {split} split had {old_count} images, and has {count}")
        elif labels != old_labels:
            phrases.append(f"the {split} split has other labels")
        elif content != old_content:
            phrases.append(f"the {split} split has other images")
    return phrases

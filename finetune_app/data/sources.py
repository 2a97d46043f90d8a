"""Open the source that the config names."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from finetune_app.config import Config, DataConfig
from finetune_app.data.builtin import digits_source, torchvision_source
from finetune_app.data.decode import read_file
from finetune_app.data.folder import list_folder
from finetune_app.data.label_file import list_label_file
from finetune_app.data.samples import TRAIN, Listing, Source
from finetune_app.data.walk import existing_folder
from finetune_app.runtime.cache import key_of
from finetune_app.runtime.errors import UserError, listing
from finetune_app.runtime.world import World


def open_source(config: Config, world: World) -> Source:
    data = config.data
    if data.source == "digits":
        return digits_source()
    if data.source == "torchvision":
        default = Path(config.cache.dir, "torchvision", str(data.name).lower())
        return torchvision_source(data, Path(data.root or default).expanduser(), world)
    root, found, stamp = world.on_main(lambda: _list_files(data))
    return Source(found, lambda index: read_file(root / found.samples[index].name), stamp)


def _list_files(config: DataConfig) -> tuple[Path, Listing, str]:
    if config.source == "csv":
        labels = Path(str(config.labels)).expanduser()
        if not labels.is_file():
            raise UserError(f"data.labels is not a file: {labels.absolute()}")
        root = existing_folder(config.root or labels.parent, "data.root")
        found = list_label_file(labels, root, config)
    else:
        root = existing_folder(str(config.root), "data.root")
        found = list_folder(root)
    if found.missing:
        problem = f"{len(found.missing)} file(s) are missing from {root}:{listing(found.missing)}"
        if not config.skip_unreadable:
            raise UserError(f"{problem}\nSet data.skip_unreadable=true to train without them.")
        found.warnings.append(problem)
    _settle_letter_case(found, config)

    stats = ((sample.name, (root / sample.name).stat()) for sample in found.samples)
    # ctime changes even when a copy keeps the old file's size and modification time.
    stamp = key_of(root.resolve(), [(n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats])
    return root, found, stamp


def _settle_letter_case(found: Listing, config: DataConfig) -> None:
    """`Cat` and `cat` are mostly one class typed twice, but `A` and `a` can be two."""
    usual: dict[str, str] = {}
    for label, _ in Counter(sample.label for sample in found.samples).most_common():
        usual.setdefault(label.casefold(), label)
    # Two folders side by side were made on purpose.
    meant = {s.label for s in found.samples if s.split == TRAIN and config.source == "folder"}
    for index, sample in enumerate(found.samples):
        label = usual[sample.label.casefold()]
        if label == sample.label:
            continue
        if config.label_case == "merge":
            found.samples[index] = replace(sample, label=label)
        elif config.label_case == "check" and not {label, sample.label} <= meant:
            raise UserError(
                f"The labels '{label}' and '{sample.label}' differ only in letter case. Set "
                "data.label_case=merge if they are one class, or data.label_case=keep."
            )


def class_names(found: Listing) -> list[str]:
    classes = sorted({sample.label for sample in found.samples})
    if len(classes) < 2:
        what = f"only one class, '{classes[0]}'" if classes else "no labelled images"
        raise UserError(
            f"Found {what}. Training needs two classes or more: data.root should hold a folder "
            f"for each, or a label file should name them.{listing(found.warnings)}"
        )
    return classes

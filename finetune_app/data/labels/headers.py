"""The names that people give to the columns of a table of labels."""

import re
from collections.abc import Sequence

from finetune_app.data.samples import visible

# For each role, tiers of usual headers: a name from an earlier tier wins.
_USUAL = {
    "file": (
        "file filename filepath fname path relpath image imagename imagefile imagefilename "
        "imagepath img imgname imgfile imgpath photo picture",
        "imageid imgid fileid photoid",
        "id name",
    ),
    "label": (
        "label labelname class classname classlabel category categoryname target",
        "species breed tag classid labelid categoryid y",
        "labels classes categories tags targets genre genres findinglabels attributes cls",
    ),
    "measurement": ("label target value score",),
    "split": ("split set subset partition dataset", "isvalid"),
}
# Numbers that are no measurement: an index that pandas wrote, a key, a fold.
_BOOKKEEPING = re.compile(
    r"|#|unnamed\W*\d+|(.*[ _.-])?(id|idx|index|no|nr|row|k?fold)|.*(?-i:[a-z]I[Dd])", re.I
)


def plain(header: str) -> str:
    return re.sub(r"[\s_.-]", "", visible(header)).lower().removeprefix("#")


def named(header: Sequence[str], name: str) -> list[int]:
    """The columns of this name: spelled just so, or else in any case and with any spacing."""
    exact = [at for at, cell in enumerate(header) if cell == name]
    return exact or [at for at, cell in enumerate(header) if plain(cell) == plain(name)]


def usual(header: Sequence[str], role: str, taken: Sequence[int] = ()) -> list[int]:
    """The columns whose names are the likeliest for the role."""
    names = {at: plain(cell) for at, cell in enumerate(header) if at not in taken}
    tiers = ([at for at, name in names.items() if name in tier.split()] for tier in _USUAL[role])
    return next(filter(None, tiers), [])


def is_bookkeeping(header: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(visible(header)))

"""The names that people give to the columns of a table of labels."""

import re
import shlex
from collections.abc import Sequence

from finetune_app.data.text import visible

# For each role, tiers of usual headers: a name from an earlier tier wins.
_USUAL = {
    "file": (
        "file filename filepath fname path relpath image imagename imagefile imagefilename "
        "imagepath img imgname imgfile imgpath photo picture",
        "imageid imgid fileid photoid",
        "id name",
    ),
    "label": (
        "label labelname class classname classlabel category categoryname target choice",
        "species breed tag classid labelid categoryid y",
        "labels classes categories tags targets genre genres findinglabels attributes cls",
    ),
    "measurement": ("label target value score",),
    "split": ("split set subset partition dataset", "isvalid"),
}
# No labels: an index that pandas wrote, a key, a fold, a model's guess, and what Label
# Studio notes of its own.
_BOOKKEEPING = re.compile(
    r"|#|unnamed\W*\d+|(.*[ _.-])?(id|idx|index|no|nr|row|k?fold)|.*(?-i:[a-z]I[Dd])"
    r"|index\..+|guess|annotator|created_at|updated_at|lead_time",
    re.I,
)


def plain(header: str) -> str:
    return re.sub(r"[\s_.-]", "", visible(header)).lower().removeprefix("#")


def _spellings(header: str) -> set[str]:
    """A field of a WebDataset's JSON is the column `json.label`."""
    return {plain(header), plain(header.rpartition(".")[2])}


def named(header: Sequence[str], name: str) -> list[int]:
    """The columns of this name: spelled just so, or else in any case and with any spacing."""
    exact = [at for at, cell in enumerate(header) if cell == name]
    return exact or [at for at, cell in enumerate(header) if plain(name) in _spellings(cell)]


def usual(header: Sequence[str], role: str) -> list[int]:
    """The columns whose names are the likeliest for the role."""
    names = list(enumerate(map(_spellings, header)))
    if any("x" in spellings for _, spellings in names):  # then `y` is a coordinate
        names = [(at, spellings - {"y"}) for at, spellings in names]
    tiers = ([at for at, own in names if own & set(tier.split())] for tier in _USUAL[role])
    return next(filter(None, tiers), [])


def multi_output_command(columns: Sequence[str]) -> str:
    """The overrides that learn each of these columns, as a shell and Hydra take them."""
    escaped = (name.replace('"', '\\"').replace("${", "\\${") for name in columns)
    names = (name if re.fullmatch(r"[A-Za-z_]\w*", name, re.A) else f'"{name}"' for name in escaped)
    return "task=multi_output " + shlex.quote(f"data.label_column=[{','.join(names)}]")


def is_bookkeeping(header: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(visible(header))) and not usual([header], "label")

"""Our heads, by the names that `model.head_type` and model folders give them."""

from dataclasses import replace
from typing import Any

from finetune_app.heads.depths import Depths
from finetune_app.heads.grid import Grid
from finetune_app.heads.head import Head, Tap
from finetune_app.heads.patches import Patches

POOLED = "pooled"  # the library's own head, for which there is no `Head`
HEADS: dict[str, type[Head]] = {"depths": Depths, "grid": Grid, "patches": Patches}


def is_local(kind: str) -> bool:
    return kind != POOLED and HEADS[kind].is_local


def stored_head(record: dict[str, Any] | None) -> Head | None:
    if not record:
        return None
    return replace(HEADS[record["kind"]](**record), taps=[Tap(**tap) for tap in record["taps"]])

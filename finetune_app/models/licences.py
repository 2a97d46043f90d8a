"""The licence of stored weights: what lies beside them says it, and never their architecture."""

from contextlib import suppress
from pathlib import Path

from finetune_app.models.origin import read_origin
from finetune_app.models.weight_files import FILE_NAMES

CARD = "README.md"


def card_licence(card: Path | None) -> str | None:
    from huggingface_hub import metadata_load

    with suppress(Exception):  # many have no card, or one that cannot be read
        licence = (metadata_load(card) or {}).get("license") if card else None
        return licence if isinstance(licence, str) else None
    return None


def local_licence(path: Path) -> str | None:
    """A folder's card is about the folder's own weights, and not any other file in it.

    It comes before config.json, into which timm copies the licence of the default weights.
    """
    folder = path.parent if path.name in FILE_NAMES else path
    return card_licence(folder / CARD) or read_origin(path).licence


def merged_licence(base: str | None, adapter: Path) -> str | None:
    """Weights under two licences have no single one."""
    return base if card_licence(adapter / CARD) in (None, base) else None

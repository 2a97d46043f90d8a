"""Read a finetuning-scheduler schedule file as it is."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from finetune_app.config import PhaseConfig
from finetune_app.runtime.errors import UserError, suggestion

_KEYS = ("params", "lr", "max_transition_epoch")
# finetuning-scheduler's own defaults: `base_max_lr`, and the patience of its early stopping.
_DEFAULT_LR, _PATIENCE = 1e-5, 3


def read_fts_schedule(path: Path, names: Sequence[str], max_epochs: int) -> list[PhaseConfig]:
    try:
        entries = _entries(yaml.safe_load(path.read_bytes()))
        prefix = _prefix([pattern for entry in entries for pattern in entry["params"]], names)
        return [
            _phase(index, entry, names, prefix, max_epochs) for index, entry in enumerate(entries)
        ]
    except (yaml.YAMLError, re.error, ValueError, TypeError) as error:
        raise UserError(f"Schedule file {path}: {error}") from None


def _entries(document: Any) -> list[dict[str, Any]]:
    numbered = {str(key): v for key, v in document.items()} if isinstance(document, dict) else {}
    if not numbered or set(numbered) != {str(index) for index in range(len(numbered))}:
        raise ValueError("its keys must be the phase numbers 0, 1, 2 and so on.")
    entries = [numbered[str(index)] for index in range(len(numbered))]
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("params"), list):
            raise ValueError(f"phase {index} needs a list of params.")
        if unsupported := [str(key) for key in entry if key not in _KEYS]:
            raise ValueError(
                f"phase {index} uses {', '.join(unsupported)}, which finetune-app does not "
                f"support. Supported keys: {', '.join(_KEYS)}."
            )
        if empty := [key for key, value in entry.items() if value is None]:
            raise ValueError(f"{empty[0]} in phase {index} has no value. Give one or delete it.")
        entry["params"] = [str(pattern) for pattern in entry["params"]]
    return entries


def _matches(pattern: str, names: Sequence[str], prefix: str) -> list[str]:
    if pattern.startswith(prefix) and pattern.removeprefix(prefix) in names:
        return [pattern.removeprefix(prefix)]
    return [name for name in names if re.match(pattern, prefix + name)]


def _prefix(patterns: Sequence[str], names: Sequence[str]) -> str:
    """The LightningModule attribute that held the backbone, such as `model.`."""
    candidates = [""]
    for pattern in patterns:
        attributes = re.findall(r"\w+\.", pattern.replace("\\.", "."))
        candidates += ["".join(attributes[:count]) for count in range(1, len(attributes) + 1)]
    return max(
        list(dict.fromkeys(candidates))[:10],
        key=lambda prefix: sum(bool(_matches(pattern, names, prefix)) for pattern in patterns),
    )


def _phase(
    index: int, entry: dict[str, Any], names: Sequence[str], prefix: str, max_epochs: int
) -> PhaseConfig:
    thaw, lr = [], None
    for pattern in entry["params"]:
        found = _matches(pattern, names, prefix)
        if not found:
            nearest = suggestion(pattern, [prefix + name for name in names])
            raise ValueError(f"'{pattern}' in phase {index} matches no parameter. {nearest}")
        thaw += found
    if "lr" in entry or index > 0:
        lr = float(entry.get("lr", _DEFAULT_LR))
        if not 0 <= lr < float("inf"):
            raise ValueError(f"the lr of phase {index} must be a number, 0 or above.")
    deadline = int(entry.get("max_transition_epoch", -1))
    if deadline < 0:
        return PhaseConfig(thaw=thaw, lr=lr, patience=_PATIENCE, epochs=max_epochs)
    return PhaseConfig(thaw=thaw, lr=lr, patience=_PATIENCE, until_epoch=deadline)

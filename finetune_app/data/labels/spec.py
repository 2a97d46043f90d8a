"""How training read its labels, so that every later table is read in the same way."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from finetune_app.core.config import DataConfig

# The keys of `data` that say how a table is read.
READING_KEYS = (
    "file_column",
    "label_column",
    "label_pattern",
    "split_column",
    "column_kinds",
    "label_separator",
    "plain_labels",
    "ignore_labels",
    "empty_labels",
    "header",
    "encoding",
    "decimal",
)


@dataclass
class Conventions:
    """What the first label file showed. Reading a file fills in the fields that are still None.

    A later file may be too small to show the same: -1 means no, unless some other row has a 0.
    """

    has_header: bool | None = None
    file_column: str | None = None
    has_loose_names: bool | None = None  # whether no name fitted its image exactly
    label_column: str | None = None  # if the labels are in one
    unread_columns: list[str] = field(default_factory=list)
    decimal: str | None = None  # as for data.decimal
    units: dict[str, str] = field(default_factory=dict)  # by column
    minus_one_is_no: bool | None = None  # or else unknown
    empty_flag_is_no: bool | None = None


@dataclass(frozen=True)
class LabelSpec:
    """What the user set and what the file showed. A model folder stores it with its task."""

    keys: Mapping[str, Any] = field(default_factory=dict)  # of `data`, other than at their defaults
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def of(cls, config: DataConfig, conventions: Conventions | None = None) -> "LabelSpec":
        return cls(_reading_keys(vars(config)), conventions or Conventions())

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "LabelSpec":
        conventions = Conventions(**record.get("conventions", {}))
        return cls(_reading_keys(record.get("data", {})), conventions)

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"data": dict(self.keys)}
        if self.conventions != Conventions():
            record["conventions"] = asdict(self.conventions)
        return record


def _reading_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = vars(DataConfig())
    keys = [key for key in READING_KEYS if key in settings]
    return {key: settings[key] for key in keys if settings[key] != defaults[key]}

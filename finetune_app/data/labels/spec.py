"""What the first label file showed of its author's habits."""

from dataclasses import dataclass, field


@dataclass
class Conventions:
    """Reading a file fills in what is still open, and later files are read by it.

    A small file may not show what its marks mean: -1 is no, unless some other row has a 0.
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

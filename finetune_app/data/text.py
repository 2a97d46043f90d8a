"""Names and labels as they look, whichever way a system or a tool has spelled them."""

import re
import unicodedata

# Colour codes, control and zero-width characters, and joiners, which count only inside the words
# of other scripts and in emoji.
_INVISIBLE = re.compile(
    r"\x1b\[[\d;]*m|[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u180e\u200b\u200e\u200f"
    r"\u202a-\u202e\u2060-\u206f\ufeff]"
    r"|(?<![^\0-\u04ff])[\u200c\u200d]+|[\u200c\u200d]+(?![^\0-\u04ff])"
)


def normalized(name: str) -> str:
    """macOS spells accented letters in two code points, and other systems in one."""
    return unicodedata.normalize("NFC", name)


def visible(text: str) -> str:
    """Without what takes no room, and with single plain spaces."""
    if not text.isprintable():
        text = _INVISIBLE.sub("", text)
    return " ".join(normalized(text).split())


def spelling(label: str) -> str:
    """pandas writes 1 as 1.0 once its column has had a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", visible(label) or label)

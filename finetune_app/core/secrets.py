"""Keep tokens and passwords out of files, the console and the tracker."""

import os
import re
import zlib
from typing import Any

HIDDEN = "<secret>"

_NAME = (
    r"[\w-]*(?:token|secret|passw(?:or)?d|credentials?|authorization|cookie|connection_string"
    r"|(?:api|access|account|private)[_-]?key(?:_id)?)|key|auth"
)
_IN_TEXT = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|\bhf_[A-Za-z0-9]{20,}"  # a URL's user and password; a hub token
    rf"|(?P<name>(?:[?&](?:sig|[\w-]*signature)|[?&.](?:{_NAME}))=)(?!true\b|false\b)[^\s&'\"]+",
    re.IGNORECASE,
)
_FROM_ENVIRONMENT = re.compile(r"<secret from (\w+) ([0-9a-f]{4})>")


def hidden_in_text(text: str) -> str:
    return _IN_TEXT.sub(lambda found: (found["name"] or "") + HIDDEN, text)


def hidden(settings: Any, is_secret: bool = False) -> Any:
    """Nested settings without their secrets. One from the environment leaves its name behind."""
    if isinstance(settings, dict):
        return {k: hidden(v, is_secret or is_secret_key(str(k))) for k, v in settings.items()}
    if isinstance(settings, list):
        return list(map(hidden, settings))
    if not isinstance(settings, str) or not (is_secret or _IN_TEXT.search(settings)):
        return settings
    for name, value in os.environ.items():
        if value == settings:
            return f"<secret from {name} {_check(value)}>"
    return HIDDEN if is_secret else hidden_in_text(settings)


def restored(settings: Any) -> Any:
    """With the secrets that the environment still holds, and without the keys of the others."""
    if isinstance(settings, dict):
        return {k: found for k, v in settings.items() if (found := restored(v)) != HIDDEN}
    if isinstance(settings, list):
        return list(map(restored, settings))
    if isinstance(settings, str) and (stored := _FROM_ENVIRONMENT.fullmatch(settings)):
        value = os.environ.get(stored[1], "")
        return value if value and _check(value) == stored[2] else HIDDEN
    return settings


def is_secret_key(key: str) -> bool:
    return any(re.fullmatch(_NAME, part, re.IGNORECASE) for part in key.split("."))


def _check(value: str) -> str:
    """Too short to reveal it. Without this, a stranger's run could ask for any variable."""
    return f"{zlib.crc32(os.fsencode(value)) & 0xFFFF:04x}"

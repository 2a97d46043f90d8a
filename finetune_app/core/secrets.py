"""Keep tokens and passwords out of files, the console and the tracker."""

import os
import re
import zlib
from typing import Any

_PLACEHOLDER = "<secret>"
# The placeholder of a secret that an environment variable held: its name, and a checksum.
_ENVIRONMENT_PLACEHOLDER = re.compile(r"<secret from (\w+) ([0-9a-f]{4})>")

_SECRET_KEY = (
    r"[\w-]*(?:token|secret|passw(?:or)?d|credentials?|authorization|cookie|connection_string"
    r"|(?:api|access|account|private)[_-]?key(?:_id)?)|key|auth"
)
_SECRET_IN_TEXT = re.compile(
    # A URL's user and password
    r"(?<=://)[^/@\s]+(?=@)"
    # A Hugging Face token
    r"|\bhf_[A-Za-z0-9]{20,}"
    # The value of a query parameter or an override with a secret's name, unless it is a flag
    rf"|(?P<name>(?:[?&](?:sig|[\w-]*signature)|[?&.](?:{_SECRET_KEY}))=)"
    r"(?!true\b|false\b)[^\s&'\"]+",
    re.IGNORECASE,
)


def hidden(settings: Any, is_secret: bool = False) -> Any:
    """Nested settings without their secrets.

    A secret that an environment variable holds leaves that variable's name behind, for `restored`.
    """
    if isinstance(settings, dict):
        return {
            key: hidden(value, is_secret or is_secret_key(str(key)))
            for key, value in settings.items()
        }
    if isinstance(settings, list):
        return [hidden(item) for item in settings]
    if not isinstance(settings, str):
        return settings
    if not is_secret and not _SECRET_IN_TEXT.search(settings):
        return settings
    for name, value in os.environ.items():
        if value == settings:
            return f"<secret from {name} {_short_checksum(value)}>"
    return _PLACEHOLDER if is_secret else hidden_in_text(settings)


def restored(settings: Any) -> Any:
    """With the secrets that the environment still holds, and without the keys of the others."""
    if isinstance(settings, dict):
        values = {key: restored(value) for key, value in settings.items()}
        return {key: value for key, value in values.items() if value != _PLACEHOLDER}
    if isinstance(settings, list):
        return [restored(item) for item in settings]
    if not isinstance(settings, str):
        return settings
    match = _ENVIRONMENT_PLACEHOLDER.fullmatch(settings)
    if not match:
        return settings
    name, checksum = match.groups()
    secret = os.environ.get(name)
    # Without the checksum, a stranger's run folder could ask for any variable.
    if secret and _short_checksum(secret) == checksum:
        return secret
    return _PLACEHOLDER


def hidden_in_text(text: str) -> str:
    return _SECRET_IN_TEXT.sub(lambda match: (match["name"] or "") + _PLACEHOLDER, text)


def is_secret_key(key: str) -> bool:
    return any(re.fullmatch(_SECRET_KEY, part, re.IGNORECASE) for part in key.split("."))


def _short_checksum(secret: str) -> str:
    """16 bits, which are too few to reveal the secret."""
    return f"{zlib.crc32(os.fsencode(secret)) & 0xFFFF:04x}"

"""Text as it is stored: a subclass of `str`, such as a str enum, stands for its plain value."""

from msgspec import json


def plain(name: str) -> str:
    """Anything but text is left as it is, for `build` to report."""
    return str.__str__(name) if isinstance(name, str) else name


def is_storable(text: str) -> bool:
    """No name or id holds a NUL or half a surrogate pair, and databases refuse both."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def id_text(id: object) -> str:
    return plain(id) if isinstance(id, str) else str(id)


to_json = json.Encoder(enc_hook=str.__str__).encode

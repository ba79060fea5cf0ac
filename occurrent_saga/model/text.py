"""Text as it is stored: a subclass of `str`, such as a str enum, stands for its plain value."""

from msgspec import json


def id_text(id: object) -> str:
    return str.__str__(id) if isinstance(id, str) else str(id)


to_json = json.Encoder(enc_hook=str.__str__).encode

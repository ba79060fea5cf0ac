"""Ids that are derived, and so come out the same every time."""

from hashlib import blake2b
from uuid import UUID

from .text import to_json


def digest(*parts: object) -> str:
    """32 hex digits. The parts are framed as JSON, so no two lists of parts run together."""
    return blake2b(to_json(parts), digest_size=16).hexdigest()


def uuid7(micros: int, entropy: int) -> UUID:
    """The RFC 9562 layout: 48 bits of milliseconds, version, 12 bits, variant, 62 bits."""
    millis = max(micros, 0) // 1000
    high, low = (entropy >> 62) & 0xFFF, entropy & (1 << 62) - 1
    return UUID(int=millis << 80 | 7 << 76 | high << 64 | 2 << 62 | low)

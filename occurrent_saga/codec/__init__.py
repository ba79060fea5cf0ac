"""Converting values to JSON and back. A value that would not read back equal is refused."""

from .masking import MASK_TEXT, with_masked_repr
from .serializer import MAX_BYTES, Serializer
from .unknown_fields import UnknownFields

__all__ = ["MASK_TEXT", "MAX_BYTES", "Serializer", "UnknownFields", "with_masked_repr"]

"""Values to JSON text and back. What is written reads back equal, or is refused there and then."""

from .masking import MASK_TEXT, with_masked_repr
from .serializer import MAX_BYTES, Serializer
from .unknown_fields import UnknownFields

__all__ = ["MASK_TEXT", "MAX_BYTES", "Serializer", "UnknownFields", "with_masked_repr"]

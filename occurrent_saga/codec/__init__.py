"""Values to JSON text and back. What is written reads back equal, or is refused there and then."""

from .leftovers import Leftovers
from .masking import MASK_TEXT, with_masked_repr
from .serializer import MAX_BYTES, Serializer

__all__ = ["MASK_TEXT", "MAX_BYTES", "Leftovers", "Serializer", "with_masked_repr"]

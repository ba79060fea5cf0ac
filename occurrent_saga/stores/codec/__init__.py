"""Values to JSON text and back. What is written reads back equal, or is refused there and then."""

from .leftovers import Leftovers
from .serializer import MAX_BYTES, Serializer

__all__ = ["MAX_BYTES", "Leftovers", "Serializer"]

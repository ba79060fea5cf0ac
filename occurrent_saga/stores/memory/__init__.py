"""A store in this process's memory. It holds the same text as the others, and behaves the same."""

from .store import MemoryStore

__all__ = ["MemoryStore"]

"""The trace window: what is stuck, why, and what to do about it, as an ASGI app."""

from ...model.extras import needs_extra

with needs_extra("ui"):
    from .app import trace_window

__all__ = ["trace_window"]

"""CloudEvents 1.0: events in, commands out, and the log as JSON Lines."""

from ...model.extras import needs_extra

with needs_extra("cloudevents"):
    from .log import BadLine, ImportReport, export_log, import_log
    from .reading import from_batch, from_cloudevent, from_message
    from .writing import to_cloudevent

__all__ = [
    "BadLine",
    "ImportReport",
    "export_log",
    "from_batch",
    "from_cloudevent",
    "from_message",
    "import_log",
    "to_cloudevent",
]

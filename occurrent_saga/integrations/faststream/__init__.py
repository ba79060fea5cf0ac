"""Events from, and commands to, FastStream's NATS JetStream and RabbitMQ brokers."""

from ...model.extras import needs_extra

with needs_extra("faststream"):
    import faststream as _  # noqa: F401  (So that its absence is the one reported.)

    from .feeding import feed
    from .nats import NatsSource
    from .rabbit import RabbitSource
    from .senders import nats_sender, rabbit_sender

__all__ = ["NatsSource", "RabbitSource", "feed", "nats_sender", "rabbit_sender"]

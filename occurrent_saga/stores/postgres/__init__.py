"""The store for many machines: PostgreSQL, through psycopg and its pool."""

from ...model.extras import needs_extra

with needs_extra("postgres"):
    from .store import PostgresStore

__all__ = ["PostgresStore"]

"""The engine, and the thin drivers that run it against a store."""

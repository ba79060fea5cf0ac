"""Four workers on NATS and PostgreSQL, under faults. The full run: python -m tests.chaos"""

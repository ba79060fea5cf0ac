"""Runs the engine against a store: publishing, working, and the runners that do both."""

"""The runner on infrastructure that users already have. Each module needs an extra."""

from occurrent_saga.testing import StoreContract


class TestEveryStore(StoreContract):
    """Runs on the `open_store` fixture of conftest.py."""

import pytest

from occurrent_saga import Runner
from tests.runtime.support import Do, Sent, puppet


@pytest.fixture
def sent():
    return Sent()


@pytest.fixture
def start(open_store, clock, sent):
    """Opens a runner on the test's store. With no sagas, it runs the puppet."""
    runners = []

    def start(*sagas, **options):
        options = {"handlers": {Do: sent}, "clock": clock, **options}
        options["store"] = options.get("store") or open_store()
        runners.append(Runner(sagas or [puppet().build()], **options))
        return runners[-1]

    yield start
    for runner in runners:
        runner.close()


@pytest.fixture
def runner(start):
    return start()

import pytest

from occurrent_saga import Handler, Runner
from tests.runtime.faulty import Crash, Faulty
from tests.runtime.scripted import RETRY, Command, Script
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


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def play(start, script, sent):
    """Opens a runner of the scripted saga, or of other builders."""

    def play(*builders, takes_failures=False, once=False, **options):
        sagas = [it.build() for it in builders or [script.builder(takes_failures)]]
        handlers = {Command: Handler(sent, once=once)}
        return start(*sagas, **{"handlers": handlers, "retry": RETRY, **options})

    return play


@pytest.fixture
def crash(script, open_store, clock, sent):
    """Runs a worker that dies during the call of one command."""

    def crash(what, takes_failures=False, once=False):
        store = Faulty(open_store())

        def die(*_):
            store.fuse = 0
            raise Crash

        sent.script[what] = die
        sagas = [script.builder(takes_failures).build()]
        handlers = {Command: Handler(sent, once=once)}
        worker = Runner(sagas, handlers=handlers, store=store, clock=clock)
        with pytest.raises(Crash):
            worker.run_pending()
        store.die()
        del sent.script[what]

    return crash

"""The order workload on one shared `transitions` machine. Its timer is an entry in a dict."""

from collections import Counter
from time import perf_counter, time

from transitions import Machine

from .ours import new_ids

calls, deadlines = Counter[str](), dict[str, float]()


class Order:
    def __init__(self, id: str) -> None:
        self.id = id

    def reserve(self, amount: int) -> None:
        calls["reserve"] += 1
        deadlines[self.id] = time() + 1800

    def ship(self) -> None:
        calls["ship"] += 1
        del deadlines[self.id]


def order(n: int) -> float:
    machine = Machine(None, ["new", "waiting", "done", "expired"], "new", auto_transitions=False)
    machine.add_transition("placed", "new", "waiting", after="reserve")
    machine.add_transition("paid", "waiting", "done", after="ship")
    machine.add_transition("timed_out", "waiting", "expired")
    ids = new_ids(n)
    began = perf_counter()
    for id in ids:
        machine.add_model(model := Order(id))
        model.placed(100)
        model.paid()
        machine.remove_model(model)
    seconds = perf_counter() - began
    assert calls == {"reserve": n, "ship": n} and not deadlines
    return n / seconds

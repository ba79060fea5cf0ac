"""How an instance ended is recorded, counted and filtered, and outlasts its history."""

from datetime import timedelta

from returns.result import Failure, Success

from occurrent_saga import Admin, Outcome, Status, transaction
from tests.runtime.support import Opened, Told, puppet

paying = transaction("pay").step("charge", lambda n, _: Success(n) if n else Failure("no")).build()


def test_outcomes_are_counted_and_filtered_before_and_after_pruning(start):
    runner = start(paying, puppet().build())
    admin = Admin(runner, actor="ann")
    for id, amount in {"paid": 1, "declined": 0, "stopped": 1}.items():
        runner.begin(paying, amount, id=id)
    runner.publish_all([Opened("done", end=True), Opened("dropped"), Opened("live")])
    admin.cancel("pay", "stopped").unwrap()
    admin.cancel("puppet", "dropped").unwrap()
    runner.run_pending()
    runner.publish(Told("dropped"))
    for pruned in (5, 0):
        found = {it: [each.id for each in runner.instances(outcome=it)] for it in Outcome}
        assert found == {
            Outcome.SUCCEEDED: ["paid", "done"],
            Outcome.FAILED: ["declined"],
            Outcome.CANCELLED: ["stopped", "dropped"],
        }
        assert len(list(runner.instances(status=Status.COMPLETED))) == 5
        stats = runner.stats()
        assert (stats.failed, stats.cancelled) == ({"pay": 1}, {"pay": 1, "puppet": 1})
        assert [it.count for it in stats.tallies if it.status is Status.COMPLETED] == [3, 2]
        assert admin.prune(timedelta(0)).unwrap() == pruned
    assert runner.instance("puppet", "live").outcome is None


def test_a_result_function_decides_the_outcome_of_each_run(start):
    results = {1: Failure("too few"), 2: Success(2)}
    runner = start(puppet().restartable().result(lambda count: results[count.inputs]).build())
    for inputs, outcome in [(1, Outcome.FAILED), (2, Outcome.SUCCEEDED), (3, None)]:
        for number in range(1, inputs + 1):
            runner.publish((Opened if number == 1 else Told)("k", end=number == inputs))
        assert runner.instance("puppet", "k").outcome is outcome

    # The function raised for three inputs, so the outcome is not known until it is fixed.
    assert runner.instance("puppet", "k").reason == "Told: KeyError: 3"
    results[3] = Failure("too many")
    assert Admin(runner, actor="ann").retry("puppet", "k").unwrap().outcome is Outcome.FAILED

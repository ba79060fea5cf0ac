"""Every outcome at every step and undo of generated transactions, against a model of the world."""

from collections import Counter
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st
from returns.result import Failure, Success

from occurrent_saga import (
    Admin,
    Direction,
    FailedNoEffect,
    ManualClock,
    Phase,
    Retry,
    Runner,
    Succeeded,
    transaction,
)
from tests.runtime.faulty import Crash, Faulty
from tests.runtime.support import drain

FORWARD, UNDO = Direction.FORWARD, Direction.UNDO
OUTCOMES = ["succeed", "refuse", "raise before", "raise after", "crash before", "crash after"]
scripts = st.lists(st.sampled_from(OUTCOMES), max_size=3)
steps = st.fixed_dictionaries(
    {FORWARD: scripts, UNDO: scripts, "idempotent": st.booleans(), "undo_idempotent": st.booleans()}
)


class World:
    """A service that honours idempotency keys only where the step says that it does."""

    def __init__(self):
        self.effects, self.keys, self.store, self.doubted = Counter(), {}, None, set()

    def call(self, step, direction, script, idempotent):
        def call(entity, context):
            at, key = (step, direction), context.idempotency_key
            assert self.keys.setdefault(at, key) == key
            assert idempotent or at not in self.doubted
            outcome = script.pop(0) if script else "succeed"
            done = idempotent and self.effects[at]
            if outcome == "refuse" and not done:
                return Failure("no")
            if "before" not in outcome and not done:
                self.effects[at] += 1
            if " " in outcome:
                self.doubted.add(at)
                self.store.fuse = 0 if "crash" in outcome else -1
                raise Crash if "crash" in outcome else ConnectionError
            return Success(entity + 1)

        def checked(entity, context):
            try:
                return call(entity, context)
            except AssertionError as error:  # The runner would take it for the handler's fault.
                raise SystemExit(error) from error

        return checked

    def truth(self, doubt):
        at = doubt.step, doubt.direction
        self.doubted.discard(at)
        return Succeeded(doubt.input + 1) if self.effects[at] else FailedNoEffect()


@settings(max_examples=60)
@given(plan=st.lists(steps, min_size=1, max_size=4))
def test_completed_means_all_once_failed_means_none_and_the_truth_settles_the_rest(new_store, plan):
    world, clock, open_store = World(), ManualClock(), new_store()
    builder, names = transaction("t", entity=int).reconcile(world.truth), "abcd"[: len(plan)]
    for name, step in zip(names, plan, strict=True):
        builder = builder.step(
            name,
            world.call(name, FORWARD, [*step[FORWARD]], step["idempotent"]),
            undo=world.call(name, UNDO, [*step[UNDO]], step["undo_idempotent"]),
            idempotent=step["idempotent"],
            undo_idempotent=step["undo_idempotent"],
        )
    for _ in range(40):
        world.store, run = Faulty(open_store()), None
        runner = Runner([builder.build()], store=world.store, clock=clock, retry=Retry(attempts=2))
        runner.begin("t", 0, id="r")
        with suppress(Crash):
            drain(runner, clock)
            run = runner.instance("t", "r").state
            if run.phase is Phase.UNKNOWN:
                Admin(runner, actor="ops").reconcile("t", "r").unwrap()
        world.store.die()
        if run and run.phase is not Phase.UNKNOWN:
            break
    assert set(world.effects.values()) <= {0, 1}
    if run.phase is Phase.COMPLETED:
        assert +world.effects == {(name, FORWARD): 1 for name in names}
        assert run.entity == len(names)
    else:
        assert run.phase is Phase.FAILED
        assert all(world.effects[name, FORWARD] == world.effects[name, UNDO] for name in names)

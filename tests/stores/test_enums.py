"""A value that was stored as one member of an enum is never read as another."""

import json
from enum import Enum, Flag, IntEnum, auto

import attrs
import pytest

from occurrent_saga import MemoryStore, ReleaseError, Runner, check_release, saga, stateless, stored


def program(plan, form=None, version=1, **more):
    fields = {"plan": attrs.field(type=form or plan)}
    fields |= {name: attrs.field(type=int, default=it) for name, it in more.items()}
    event = attrs.make_class("Joined", fields, frozen=True)
    builder = saga("plans", state=event, version=version).correlate_all(lambda _: "k")
    return builder.starts_on(event).evolve(event, lambda _, e: e).build(), event


def join(store, plan, form=None, value=None):
    built, event = program(plan, form)
    with Runner([built], store=store) as runner:
        runner.publish(event(value or plan.PAID))


def stored_plan(store, built):
    with Runner([built], store=store) as runner:
        return runner.instance("plans", "k").state.plan


@pytest.mark.parametrize("kind", [Enum, IntEnum, Flag])
@pytest.mark.parametrize("members", ["FREE TRIAL PAID", "PAID FREE", "FREE TRIAL PREMIUM"])
def test_a_release_that_shifts_the_numbers_is_refused(kind, members, open_store):
    join(open_store(), kind("Plan", "FREE PAID"))
    shifted, _ = program(kind("Plan", members))
    store = open_store()
    assert not check_release([shifted], store).ok
    with pytest.raises(ReleaseError, match=r"was stored as .*\(FREE = 1, PAID = 2\)"):
        Runner([shifted], store=store)
    pinned = kind("Plan", {"FREE": 1, "TRIAL": 4, "PAID": 2})
    assert stored_plan(store, program(pinned)[0]) is pinned.PAID


def test_an_enum_that_is_only_a_key_is_checked_too():
    store, old, new = MemoryStore(), Enum("Plan", "FREE PAID"), Enum("Plan", "FREE TRIAL PAID")
    join(store, old, dict[old, int], {old.PAID: 1})
    assert "would now be read as TRIAL" in str(
        check_release([program(new, dict[new, int])[0]], store)
    )


def test_a_member_may_be_added_at_the_end_or_renamed_if_its_number_is_written_out():
    class Plan(Enum):
        FREE = 1
        PREMIUM = 2

    store, longer = MemoryStore(), Enum("Plan", "FREE PAID TRIAL")
    join(store, Enum("Plan", "FREE PAID"))
    assert stored_plan(store, program(longer)[0]) is longer.PAID
    assert stored_plan(store, program(Plan)[0]) is Plan.PREMIUM


class Unrecorded(MemoryStore):
    """Keeps editions as the library did before it recorded enums, until `upgraded` is set."""

    upgraded = False

    def register(self, edition):
        doc = json.loads(edition.doc)
        if not self.upgraded:
            del doc["enums"]
        super().register(edition._replace(doc=json.dumps(doc)))


@stored("Plan")
class Before(Enum):
    FREE = auto()
    PAID = auto()


@stored("Plan")
class After(Enum):
    FREE = auto()
    TRIAL = auto()
    PAID = auto()


@stored("Plan")
class Pinned(Enum):
    FREE = 1
    TRIAL = 3
    PAID = 2


@pytest.fixture
def unrecorded():
    store = Unrecorded()
    join(store, Before)
    store.upgraded = True
    return store


def test_numbers_that_no_release_recorded_are_not_guessed_at(unrecorded):
    with pytest.raises(ReleaseError, match=r"may have shifted. Write out the numbers"):
        Runner([program(After)[0]], store=unrecorded)
    assert stored_plan(unrecorded, program(Pinned)[0]) is Pinned.PAID


def test_the_unchanged_program_opens_such_a_store_and_records_them(unrecorded):
    assert stored_plan(unrecorded, program(Before)[0]) is Before.PAID
    assert stored_plan(unrecorded, program(Before, seats=1)[0]) is Before.PAID
    assert "would now be read as TRIAL" in str(check_release([program(After)[0]], unrecorded))


@pytest.mark.parametrize("recorded", [True, False])
def test_a_queued_command_that_only_a_handler_names_is_checked(recorded):
    old, new = program(Before)[1], program(After)[1]
    started = attrs.make_class("Started", [])
    built = stateless("s").on(started, lambda _: old(Before.PAID)).build()
    store = Unrecorded()
    store.upgraded = recorded
    with Runner([built], handlers={old: print}, store=store) as runner:
        runner.publish(started())
    assert check_release([built], store, handlers={old: print}).ok
    assert not check_release([built], store, handlers={new: print}).ok


@pytest.mark.parametrize("members", ["FREE TRIAL PAID", "BASIC TRIAL PREMIUM"])
def test_a_new_name_for_the_enum_does_not_hide_a_shift(members):
    store = MemoryStore()
    join(store, Enum("Plan", "FREE PAID"))
    assert not check_release([program(Enum("Tier", members))[0]], store).ok
    renamed = Enum("Tier", "FREE PAID TRIAL")
    assert stored_plan(store, program(renamed)[0]) is renamed.PAID


def test_nor_does_it_in_a_store_that_recorded_no_numbers(unrecorded):
    assert not check_release([program(Enum("Tier", "FREE TRIAL PAID"))[0]], unrecorded).ok


@pytest.mark.parametrize(("members", "ok"), [("FREE TRIAL PAID", False), ("LOW HIGH", True)])
def test_an_enum_that_has_gone_is_compared_with_a_new_one_like_it(members, ok):
    store = MemoryStore()
    join(store, Enum("Plan", "FREE PAID"))
    _, event = program(Enum("Tier", members))
    stored(version=2, upcasters={1: lambda old: old})(event)
    built = saga("plans", state=event).correlate_all(lambda _: "k").starts_on(event)
    assert check_release([built.evolve(event, lambda _, e: e).build()], store).ok == ok

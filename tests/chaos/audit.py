"""What must be true of the calls that the outside world received, whatever the faults were."""

from collections import Counter
from datetime import timedelta

from occurrent_saga import Phase

from .shop import is_undeliverable

MARGIN = timedelta(seconds=1)
"""The broker stamps a message a moment before it counts it as part of the backlog."""


def order_problems(calls, deadline, paid):
    """`calls` are the names and keys for one number. `paid` is when the broker got its payment."""
    made = list(dict.fromkeys(what for what, _ in calls if what in ("bill", "ship", "cancel")))
    if made not in (["bill", "ship"], ["bill", "cancel"]):
        yield f"the order's commands were {made}"
    elif "cancel" in made and paid and paid < deadline - MARGIN:
        yield "cancelled, though paid in time"
    elif "ship" in made and not (paid and paid < deadline):
        yield "shipped, though not paid in time"
    for what, keys in Counter(what for what, _ in set(calls)).items():
        if keys > 1:
            yield f"{what} came under {keys} keys"


def checkout_problems(calls, number, phase, was_in_doubt):
    names = [what for what, _ in calls]
    for what in ("charge", "refund"):
        if names.count(what) > 1:
            yield f"{what} was called {names.count(what)} times"
    made = [it for it in dict.fromkeys(names) if it not in ("bill", "ship", "cancel")]
    if was_in_doubt and "charge" not in made:
        expected = Phase.FAILED, ["hold", "free"]
    elif is_undeliverable(number):
        expected = Phase.FAILED, ["hold", "charge", "refund", "free"]
    else:
        expected = Phase.COMPLETED, ["hold", "charge", "deliver"]
    if (phase, made) != expected:
        yield f"the checkout is {phase} after {made}"


def tally_problems(calls, counted, orders):
    """`counted` are the numbers that the hot instance took, in the order of its history."""
    if sorted(counted) != list(range(orders)):
        yield f"The tally took {len(counted)} events for {len(set(counted))} of {orders} orders."
    if [what for what, _ in dict.fromkeys(calls)] != [f"count-{number}" for number in counted]:
        yield "The tally's commands did not leave in order, each under one key."

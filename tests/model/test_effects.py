from datetime import date, datetime, timedelta

import pytest

from occurrent_saga import Issue, StartTimeout, StartTimeoutAt


@pytest.mark.parametrize(
    ("effect", "when", "message"),
    [
        (StartTimeoutAt, datetime(2030, 1, 1), "timer 't' has no time zone"),  # noqa: DTZ001
        (StartTimeoutAt, date(2030, 1, 1), "must be a datetime"),
        (StartTimeout, 30, "must be a timedelta"),
        (StartTimeout, timedelta(microseconds=-1), "is negative"),
    ],
)
def test_a_timer_with_no_clear_time_is_refused(effect, when, message):
    with pytest.raises((TypeError, ValueError), match=message):
        effect("t", when)


def test_an_issue_is_a_value_that_shows_only_the_options_given():
    issue = Issue("go", headers={"a": "1"})
    assert issue in {Issue("go", headers={"a": "1"})} and issue != Issue("go")
    assert repr(issue) == "Issue('go', headers={'a': '1'})"

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from occurrent_saga import TimerWheel

CENTURY = 100 * 366 * 86400 * 10**6
keys = st.integers(0, 12)
spans = st.integers(0, 52).flatmap(lambda bits: st.integers(0, min(2**bits, CENTURY)))
signed = spans | spans.map(int.__neg__)


class WheelAndSortedList(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.wheel, self.model = 0, TimerWheel(), {}

    @rule(key=keys, after=signed)
    def arm(self, key, after):
        self.wheel.arm(key, self.now + after)
        self.model[key] = self.now + after

    @rule(key=keys)
    def cancel(self, key):
        self.wheel.cancel(key)
        self.model.pop(key, None)

    @rule(by=signed, limit=st.none() | st.integers(1, 3))
    def move(self, by, limit):
        self.now += by
        expected = sorted(due for due in self.model.values() if due <= self.now)[:limit]
        assert [self.model.pop(key) for key in self.wheel.advance(self.now, limit)] == expected

    @rule(offset=st.integers(-1, 0))
    def move_to_the_edge(self, offset):
        self.move(min(self.model.values(), default=self.now) + offset - self.now, None)

    @invariant()
    def agree(self):
        assert len(self.wheel) == len(self.model)
        assert self.wheel.earliest() == min(self.model.values(), default=None)


TestWheel = WheelAndSortedList.TestCase
TestWheel.settings = settings(max_examples=60)

"""A saga that gives whatever effects a test hands it."""

from attrs import frozen

from occurrent_saga import CommandFailed, Issue, Retry, saga
from tests.runtime.support import MINUTE, Do

RETRY = Retry(attempts=3, first=MINUTE)


@frozen
class Cue:
    key: str
    number: int
    end: bool = False


@frozen
class Answer:
    key: str


@frozen
class Mail:
    key: str
    what: str


@frozen
class Reminder(Mail):
    pass


Command = Do | Mail


def do(what, lane=None):
    return Issue(Do("k", what), lane=lane)


def mail(what, lane=None):
    return Issue(Mail("k", what), lane=lane)


class Script:
    def __init__(self):
        self.effects = []

    def cue(self, *effects, key="k", end=False):
        """An event to which the saga answers with these effects."""
        self.effects.append(list(effects))
        return Cue(key, len(self.effects) - 1, end)

    def answer(self, _, cue):
        return self.effects[cue.number]

    def builder(self, takes_failures=False, version=1):
        builder = (
            saga("s", state=bool, initial=False, commands=Command, version=version)
            .correlate_all(lambda event: event.key)
            .starts_on(Cue)
            .evolve(Cue, lambda _, cue: cue.end)
            .react(Cue, self.answer)
            .react(Answer, lambda *_: [mail("answered")])
            .is_terminal(lambda ended: ended)
        )
        return builder.react(CommandFailed, report) if takes_failures else builder


def report(_, failure):
    return [mail(f"{failure.command.what} {'failed' if failure.certain else 'in doubt'}")]


def records(runner, kind, saga="s"):
    return [record for record in runner.timeline(saga, "k") if record.kind == kind]


def withdrawn(runner):
    """Each withdrawn command, and whether it may have had its effect."""
    found = records(runner, "withdrawn")
    return [(command.what, record.uncertain) for record in found for command in record.commands]

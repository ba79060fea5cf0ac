"""Every error that the library raises on purpose."""


class SagaError(Exception):
    """The base of all our errors."""


class DefinitionError(SagaError):
    """A saga, or a runner's set of sagas and handlers, is wrong. `problems` lists every cause."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class ReleaseError(DefinitionError):
    """This code would strand instances that are in the store."""


class ReactionError(SagaError):
    """One of a saga's functions gave, or asked for, something that it must not."""


class EncodingError(SagaError, ValueError):
    """A value would not read back as it was written, or is past a limit."""


class UnreadableError(SagaError):
    """Something stored cannot be read or run by this code."""


class StoreError(SagaError):
    """The store is busy, full, unreachable or not ours. Never counted against a saga."""


class ConflictError(StoreError):
    """Another writer came first, so nothing of this batch was stored."""


class ParkedError(SagaError):
    """What a caller waits for cannot happen until an operator steps in."""

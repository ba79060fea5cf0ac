"""A money transfer with no coordinator: each event leads to the next command, or to a refund."""

from attrs import define, field, frozen

from occurrent_saga import Context, Issue, Reply, Runner, stateless


@frozen
class Transfer:
    source: str
    destination: str
    amount: int


@frozen
class TransferRequested:
    transfer: Transfer


@frozen
class Debited:
    transfer: Transfer


@frozen
class DebitRefused:
    transfer: Transfer


@frozen
class CreditRefused:
    transfer: Transfer


@frozen
class Debit:
    transfer: Transfer


@frozen
class Credit:
    transfer: Transfer


@frozen
class Refund:
    transfer: Transfer


transfer = (
    stateless("transfer", commands=Debit | Credit | Refund)
    .on(TransferRequested, lambda e: Issue(Debit(e.transfer), target=e.transfer.source))
    .on(Debited, lambda e: Issue(Credit(e.transfer), target=e.transfer.destination))
    .on(CreditRefused, lambda e: Issue(Refund(e.transfer), target=e.transfer.source))
    .build()
)


@define
class Bank:
    """A command may come twice, so the bank keeps its answer to each and gives that again."""

    balances: dict[str, int]
    answers: dict[str, Reply] = field(factory=dict)

    def handle(self, command: Debit | Credit | Refund, context: Context) -> Reply:
        if context.idempotency_key not in self.answers:
            print(f"{type(command).__name__} {command.transfer.amount} at {context.target}")
            self.answers[context.idempotency_key] = self.book(command, context.target or "")
        return self.answers[context.idempotency_key]

    def book(self, command: Debit | Credit | Refund, account: str) -> Reply:
        match command:
            case Debit(it) if self.balances.get(account, 0) < it.amount:
                return Reply(DebitRefused(it))
            case Debit(it):
                self.balances[account] -= it.amount
                return Reply(Debited(it))
            case Credit(it) if account not in self.balances:
                return Reply(CreditRefused(it))
            case _:
                self.balances[account] += command.transfer.amount
                return Reply()


def main() -> None:
    bank = Bank({"checking": 100, "savings": 0})
    with Runner([transfer], handlers={Debit | Credit | Refund: bank.handle}) as runner:
        for destination in ("savings", "closed-account"):
            runner.publish(TransferRequested(Transfer("checking", destination, 30)))
            runner.run_pending()
            print(f"  Balances: {bank.balances}")


if __name__ == "__main__":
    main()

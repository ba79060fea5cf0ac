"""An auction with a closing time, which a bid in the last two minutes puts off."""

from datetime import UTC, datetime, timedelta

from attrs import frozen

from occurrent_saga import END, ManualClock, Received, Runner, flow, goto, on, timeout


@frozen
class AuctionOpened:
    auction_id: str
    closes_at: datetime


@frozen
class BidPlaced:
    auction_id: str
    bidder: str
    amount: int
    at: datetime


@frozen
class Sell:
    auction_id: str
    bidder: str
    amount: int


@frozen
class Withdraw:
    auction_id: str


AuctionEvent = AuctionOpened | BidPlaced
AuctionCommand = Sell | Withdraw
LAST_CALL = timedelta(minutes=2)


def closing_time(received: Received) -> datetime:
    planned, bid = received.initiating(AuctionOpened).closes_at, received.last(BidPlaced)
    return max(planned, bid.at + LAST_CALL) if bid else planned


def settle(received: Received) -> list[AuctionCommand]:
    if received.none(BidPlaced):
        return [Withdraw(received.initiating(AuctionOpened).auction_id)]
    best = max(received.all(BidPlaced), key=lambda bid: bid.amount)
    return [Sell(best.auction_id, best.bidder, best.amount)]


auction = (
    flow("auction", events=AuctionEvent, commands=AuctionCommand)
    .correlate_all(lambda e: e.auction_id)
    .starts_on(AuctionOpened)
    .step(
        "bidding",
        on(BidPlaced, then=goto("bidding")),  # Entering the step again sets its deadline anew.
        timeout(settle, at=closing_time, then=END),
    )
    .build()
)


def main() -> None:
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    clock = ManualClock(noon - timedelta(hours=1))
    handlers = {AuctionCommand: lambda command, _: print(f"{clock.now():%H:%M} {command}")}
    with Runner([auction], handlers=handlers, clock=clock) as runner:
        runner.publish_all([AuctionOpened("vase", noon), AuctionOpened("lamp", noon)])
        runner.publish(BidPlaced("vase", "early bird", 100, clock.now()))
        clock.advance(timedelta(minutes=59))
        runner.publish(BidPlaced("vase", "sniper", 110, clock.now()))
        while wake_at := runner.run_pending():
            clock.set(wake_at)


if __name__ == "__main__":
    main()

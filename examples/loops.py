"""One saga, driven three ways: from a loop of your own, by a thread, and in a FastAPI app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from queue import Empty, Queue

from attrs import frozen
from fastapi import FastAPI
from fastapi.testclient import TestClient

from occurrent_saga import END, AsyncRunner, Context, Runner, flow, on, timeout


@frozen
class SeatHeld:
    seat: str


@frozen
class SeatPaid:
    seat: str


@frozen
class ReleaseSeat:
    seat: str


hold = (
    flow("seat-hold")
    .correlate_all(lambda e: e.seat)
    .starts_on(SeatHeld)
    .step(
        "held",
        on(SeatPaid, then=END),
        timeout(
            lambda received: [ReleaseSeat(received.initiating(SeatHeld).seat)],
            after=timedelta(seconds=0.5),
            then=END,
        ),
    )
    .build()
)


def release(command: ReleaseSeat, context: Context) -> None:
    print(f"  released {command.seat}")


def in_your_own_loop(inbox: Queue[SeatHeld | SeatPaid]) -> None:
    with Runner([hold], handlers={ReleaseSeat: release}) as runner:
        # Timers wait while there is a backlog, which may hold the event that cancels them.
        while (wake_at := runner.run_pending(limit=100, timers=inbox.empty())) or not inbox.empty():
            pause = max((wake_at - datetime.now(UTC)).total_seconds(), 0) if wake_at else 0
            with suppress(Empty):
                runner.publish(inbox.get(timeout=pause))


def on_a_thread() -> None:
    with Runner([hold], handlers={ReleaseSeat: release}).start() as runner:
        runner.publish(SeatHeld("2A"))
        runner.wait_for(hold, "2A")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with AsyncRunner([hold], handlers={ReleaseSeat: release}) as runner:
        app.state.sagas = await runner.start()
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/seats/{seat}/hold")
async def hold_seat(seat: str) -> str:
    await app.state.sagas.publish(SeatHeld(seat))
    return "held"


@app.get("/seats/{seat}/outcome")
async def outcome(seat: str) -> str:
    instance = await app.state.sagas.wait_for(hold, seat)
    return str(instance.status.value)


if __name__ == "__main__":
    print("In your own loop:")
    events = Queue[SeatHeld | SeatPaid]()
    for event in (SeatHeld("1A"), SeatPaid("1A"), SeatHeld("1B")):
        events.put(event)
    in_your_own_loop(events)

    print("On a background thread:")
    on_a_thread()

    print("In a FastAPI app:")
    with TestClient(app) as client:
        client.post("/seats/3A/hold")
        assert client.get("/seats/3A/outcome").json() == "completed"

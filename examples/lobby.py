"""A game lobby: start once two players and a referee are in, or close after ten minutes."""

from datetime import timedelta

from attrs import frozen

from occurrent_saga import (
    END,
    NEXT,
    STAY,
    ManualClock,
    Received,
    Runner,
    all_of,
    event,
    flow,
    on,
    timeout,
    when,
)


@frozen
class GameCreated:
    game_id: str


@frozen
class PlayerJoined:
    game_id: str
    player: str


@frozen
class RefereeAssigned:
    game_id: str


@frozen
class GameFinished:
    game_id: str


@frozen
class GameAbandoned:
    game_id: str


@frozen
class StartGame:
    game_id: str
    players: tuple[str, ...]


@frozen
class TurnAway:
    game_id: str
    player: str


@frozen
class CloseGame:
    game_id: str


GameEvent = GameCreated | PlayerJoined | RefereeAssigned | GameFinished | GameAbandoned
GameCommand = StartGame | TurnAway | CloseGame
PATIENCE = timedelta(minutes=10)


def start(received: Received) -> list[StartGame]:
    players = tuple(joined.player for joined in received.all(PlayerJoined))
    return [StartGame(received.initiating(GameCreated).game_id, players)]


def close(received: Received) -> list[CloseGame]:
    return [CloseGame(received.initiating(GameCreated).game_id)]


lobby = (
    flow("lobby", events=GameEvent, commands=GameCommand)
    .correlate_all(lambda e: e.game_id)
    .starts_on(GameCreated)
    .step(
        "gathering",
        when(all_of(event(PlayerJoined, 2), event(RefereeAssigned)), start, then=NEXT),
        timeout(close, after=PATIENCE, then=END),
    )
    .step(
        "playing",
        on(PlayerJoined, lambda e, _: [TurnAway(e.game_id, e.player)], then=STAY),
        on(GameFinished, then=END),
    )
    .anytime(on(GameAbandoned, lambda _, received: close(received), then=END))
    .build()
)


def main() -> None:
    clock = ManualClock()
    with Runner([lobby], handlers={GameCommand: lambda it, _: print(it)}, clock=clock) as runner:
        runner.publish_all(
            [
                GameCreated("busy"),
                GameCreated("quiet"),
                PlayerJoined("busy", "north"),
                PlayerJoined("quiet", "east"),
                RefereeAssigned("busy"),
                PlayerJoined("busy", "south"),
                PlayerJoined("busy", "west"),
            ]
        )
        runner.run_pending()
        clock.advance(PATIENCE)
        runner.run_pending()


if __name__ == "__main__":
    main()

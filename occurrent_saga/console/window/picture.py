"""Laying out a route for SVG: boxes in a column, with longer arrows in lanes to their right."""

from itertools import accumulate, count

from attrs import frozen

from .route import Link, Place

WIDTH = 236
HEAD = 36
ROW = 22
GAP = 22
_LANE = 14
_BEND = 6


@frozen
class Box:
    place: Place
    top: int
    height: int


@frozen
class Arrow:
    path: str
    look: str


@frozen
class Picture:
    boxes: list[Box]
    arrows: list[Arrow]
    width: int
    height: int
    box_width: int = WIDTH
    head: int = HEAD
    row: int = ROW


def draw(places: list[Place], links: list[Link]) -> Picture | None:
    if not places:
        return None
    heights = [HEAD + (ROW * len(place.exits) + 8 if place.exits else 0) for place in places]
    tops = list(accumulate((it + GAP for it in heights), initial=GAP + 8))
    arrows = [Arrow(f"M{WIDTH // 2} 8V{tops[0] - 1}", "taken")]
    jumps: list[tuple[int, int, str]] = []
    for link in links:
        source = tops[link.source]
        target = tops[link.target]
        if link.target == link.source + 1:
            arrows.append(Arrow(f"M{WIDTH // 2} {target - GAP}V{target - 1}", link.look))
        else:
            jumps.append((source + HEAD // 4, target + HEAD * 3 // 4, link.look))
    for top, place in zip(tops, places, strict=False):
        for at, exit in enumerate(place.exits):
            if exit.target is not None:
                start = top + HEAD + 4 + ROW * at + ROW // 2
                jumps.append(
                    (start, tops[exit.target] + HEAD // 2, "taken" if exit.taken else "open")
                )
    lanes = _lanes(jumps)
    arrows += [Arrow(_around(start, end, lanes[end]), look) for start, end, look in jumps]
    arrows.sort(key=lambda arrow: arrow.look != "open")  # The way taken is drawn on top.
    boxes = list(map(Box, places, tops, heights))
    return Picture(
        boxes=boxes, arrows=arrows, width=_x(max(lanes.values(), default=-1)), height=tops[-1] - GAP
    )


def _lanes(jumps: list[tuple[int, int, str]]) -> dict[int, int]:
    """Jumps that end at one point share a lane. Short ones get the inner lanes."""
    reach: dict[int, tuple[int, int]] = {}
    for start, end, _ in jumps:
        low, high = reach.get(end, (end, end))
        reach[end] = min(low, start), max(high, start)
    lanes: dict[int, int] = {}
    for end in sorted(reach, key=lambda end: reach[end][1] - reach[end][0]):
        low, high = reach[end]
        busy = {
            lane
            for other, lane in lanes.items()
            if reach[other][0] <= high and low <= reach[other][1]
        }
        lanes[end] = next(lane for lane in count() if lane not in busy)
    return lanes


def _x(lane: int) -> int:
    return WIDTH + 8 + _LANE * (lane + 1)


def _around(start: int, end: int, lane: int) -> str:
    x = _x(lane)
    bend = _BEND if end > start else -_BEND
    return (
        f"M{WIDTH} {start}H{x - _BEND}Q{x} {start} {x} {start + bend}"
        f"V{end - bend}Q{x} {end} {x - _BEND} {end}H{WIDTH + 1}"
    )

"""Decide whether what a model sees on a device has left that device's own baseline.

An hour is held only against the same time of day, give or take an hour. It is usual if it is like that time on the
same day of an earlier week, or like that time on most days. So nights and closed Sundays raise nothing.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from jetfleet_protocol.wording import rounded
from jetfleet_server.schemas.vitals import Scene, SceneHour, Summary

HOUR_S, DAY_S, WEEK_S = 3600, 86400, 7 * 86400
KEPT_S = 2 * WEEK_S + 2 * HOUR_S
MAX_HOURS = 400
# An unusual hour joins the baseline only in time for the next week. A fault then alerts for days, and a lasting change
# does not alert for ever.
DOUBTED_S = 6 * DAY_S
HOURS_IN_A_ROW = 3
BLIND_S = 3 * DAY_S  # longer than any weekend
KEPT_CLASSES, MAX_CLASS_CHARS = 12, 40

LEAST_FRAMES = LEAST_FOUND = 50
SCORE_MARGIN = 0.05
RATE_FACTOR, RATE_MARGIN = 2, 0.05
MIX_MARGIN = 0.25  # the share of the predictions that would have to change their class

SCORE, RATE, MIX, BLACK, FROZEN = "score", "rate", "mix", "black", "frozen"


def hour_is_over(scene: Scene, summary: Summary, at: float) -> bool:
    return at >= scene.hour.start + HOUR_S or not scene.hour.decoded_like(summary)


def next_hour(
    scene: Scene | None, hours: Sequence[SceneHour], summary: Summary, at: float
) -> tuple[Scene, list[SceneHour]]:
    """Judge the hour that has ended, and add it to the baseline."""
    hours = [hour for hour in hours if at - hour.start <= KEPT_S][1 - MAX_HOURS :]
    if scene:
        verdicts = {name: own for name, judge in JUDGES.items() if (own := judge(scene.hour, hours)) is not None}
        hours.append(scene.hour.model_copy(update={"verdicts": scene.hour.verdicts | verdicts}))
    hour = SceneHour(start=int(at // HOUR_S * HOUR_S), version=summary.version, thresholds=summary.thresholds)
    excused = tuple(fault for fault in (BLACK, FROZEN) if _is_usual_fault(fault, hour, hours))
    return Scene(at=at, hour=hour, excused=excused, drift=_lasting(hours, hour)), hours


def counted(scene: Scene, summary: Summary, at: float) -> Scene:
    hour, found = scene.hour, summary.found or sum(summary.classes.values())
    classes = Counter(hour.classes) + Counter({name[:MAX_CLASS_CHARS]: n for name, n in summary.classes.items()})
    faults = {BLACK: summary.black, FROZEN: summary.frozen}
    camera = next((f for f, count in faults.items() if 0 < summary.pictures <= count and f not in scene.excused), "")
    sums = {
        "frames": hour.frames + summary.decoded,
        "found": hour.found + found,
        "scores": round(hour.scores + found * (summary.mean_score or 0), 2),
        "classes": dict(classes.most_common(KEPT_CLASSES)),
        "pictures": hour.pictures + summary.pictures,
        "faults": dict(Counter(hour.faults) + Counter(faults)),
        "verdicts": hour.verdicts | ({camera: camera} if camera else {}),
    }
    return scene.model_copy(update={"at": at, "hour": hour.model_copy(update=sums), "camera": camera})


def _peers(hour: SceneHour, hours: Sequence[SceneHour], name: str) -> tuple[list[SceneHour], list[SceneHour]]:
    """Return the same time on earlier days, and those of them that fell on the same day of the week."""

    def near(other: SceneHour, period_s: int) -> bool:
        return (age := hour.start - other.start) >= period_s - HOUR_S and (age + HOUR_S) % period_s <= 2 * HOUR_S

    daily = [h for h in hours if near(h, DAY_S) and (not h.verdicts.get(name) or hour.start - h.start > DOUBTED_S)]
    return daily, [other for other in daily if near(other, WEEK_S)]


def _is_usual_fault(fault: str, hour: SceneHour, hours: Sequence[SceneHour]) -> bool:
    seen = [other for other in hours if other.pictures]
    sound = [other for other in seen if other.faults.get(fault, 0) < other.pictures]
    if seen and hour.start - (sound[-1] if sound else seen[0]).start >= BLIND_S:
        return False
    daily, weekly = _peers(hour, seen, fault)
    if not daily:  # nobody knows yet whether this is its night
        return fault == BLACK

    def days(peers: Sequence[SceneHour], with_fault: bool) -> set[int]:
        chosen = (other for other in peers if not with_fault or 20 * other.faults.get(fault, 0) >= other.pictures)
        return {round((hour.start - other.start) / DAY_S) for other in chosen}

    return bool(days(weekly, True)) or 2 * len(days(daily, True)) >= len(days(daily, False))


def _usual_range(
    hour: SceneHour, hours: Sequence[SceneHour], name: str, measure: Callable[[SceneHour], float | None]
) -> tuple[float, float, float] | None:
    """Return the hour's value and the ends of what is usual, or None if either is unknown."""
    daily, weekly = (
        sorted(own for other in peers if hour.decoded_like(other) and (own := measure(other)) is not None)
        for peers in _peers(hour, hours, name)
    )
    if (value := measure(hour)) is None or not weekly:
        return None
    usual = [*weekly, daily[len(daily) // 3], daily[-1 - len(daily) // 3]]  # a weekend is under a third of the days
    return value, min(usual), max(usual)


# Each judge returns what is unusual about an hour, an empty text if nothing is, and None if it cannot tell.


def _judge_score(hour: SceneHour, hours: Sequence[SceneHour]) -> str | None:
    found = _usual_range(
        hour, hours, SCORE, lambda h: h.scores / h.found if h.scores and h.found >= LEAST_FOUND else None
    )
    if found is None:
        return None
    value, low, high = found
    is_usual = low - SCORE_MARGIN <= value <= high + SCORE_MARGIN
    return "" if is_usual else f"Its mean score is {value:.2f}, and usually {low:.2f} to {high:.2f} at this time."


def _judge_rate(hour: SceneHour, hours: Sequence[SceneHour]) -> str | None:
    if (
        found := _usual_range(hour, hours, RATE, lambda h: h.found / h.frames if h.frames >= LEAST_FRAMES else None)
    ) is None:
        return None
    value, low, high = found
    if not (least := low / RATE_FACTOR - RATE_MARGIN) <= value <= high * RATE_FACTOR + RATE_MARGIN:
        usual = f"{rounded(low, 2)} to {rounded(high, 2)}"
        return f"It finds {rounded(value, 2)} objects a frame, and usually {usual} at this time."
    return None if least <= 0 and value <= RATE_MARGIN else ""  # a quiet night does not show that all is well again


def _judge_mix(hour: SceneHour, hours: Sequence[SceneHour]) -> str | None:
    def shares(of: SceneHour) -> Counter[str]:
        return Counter({name: 1000 * count // of.found for name, count in of.classes.items()})

    alike = [other for other in hours if hour.decoded_like(other) and other.found >= LEAST_FOUND]
    daily, weekly = _peers(hour, alike, MIX)
    if hour.found < LEAST_FOUND or not weekly or not (now := shares(hour)):
        return None
    usual = min(map(shares, daily), key=lambda own: (now - own).total())
    if (gained := now - usual).total() <= 1000 * MIX_MARGIN:
        return ""
    name = gained.most_common(1)[0][0]
    return f"{name} is {now[name] / 1000:.0%} of what it finds, and usually {usual[name] / 1000:.0%} at this time."


JUDGES = {SCORE: _judge_score, RATE: _judge_rate, MIX: _judge_mix}


def _lasting(hours: Sequence[SceneHour], hour: SceneHour) -> str:
    """Describe what has been unusual in each of the last hours that could be judged."""
    recent = [other for other in hours if hour.decoded_like(other) and hour.start - other.start < BLIND_S]
    runs = ([other.verdicts[name] for other in recent if name in other.verdicts][-HOURS_IN_A_ROW:] for name in JUDGES)
    return " ".join(run[-1] for run in runs if len(run) == HOURS_IN_A_ROW and all(run))

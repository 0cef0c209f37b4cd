"""Keep each device's summaries, hour by hour, as the baseline against which drift is judged."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from sqlmodel import Session

from jetfleet_server.results.rules import drift
from jetfleet_server.schemas.vitals import Scene, SceneHour, Summary, Vitals
from jetfleet_server.store.tables.base import now
from jetfleet_server.store.tables.results import Baseline

MAX_SCENES = 32
HOURS = TypeAdapter(list[SceneHour])


def after_summary(session: Session, device: str, vitals: Vitals, body: dict[str, Any], at: float) -> Vitals:
    """The hour that is under way lies in the vitals, so the baseline is read and written only once an hour."""
    try:
        summary = Summary.model_validate(body)
    except ValidationError:
        return vitals
    scene: Scene | None = vitals.scenes.get(summary.model)
    if scene is None and len(vitals.scenes) >= MAX_SCENES:
        return vitals
    if scene is None or drift.hour_is_over(scene, summary, at):
        row = session.get(Baseline, (device, summary.model))
        scene, hours = drift.next_hour(scene, HOURS.validate_json(row.hours_json) if row else [], summary, at)
        text = HOURS.dump_json(hours, exclude_defaults=True).decode()
        session.merge(Baseline(device_id=device, model=summary.model, changed_at=now(), hours_json=text))
    return vitals.model_copy(update={"scenes": vitals.scenes | {summary.model: drift.counted(scene, summary, at)}})

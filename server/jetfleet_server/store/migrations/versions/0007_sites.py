"""Let settings stand side by side, and add devices' histories, notes, and limits on tokens and webhooks."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXTS = {
    "auditentry": {"summary": "", "subjects": ""},
    "webhook": {"selector": "", "severity": "warning"},
    "modelversion": {"note": ""},
    "rollout": {"note": ""},
}


def upgrade() -> None:
    for table, columns in TEXTS.items():
        for name, default in columns.items():
            op.add_column(table, sa.Column(name, sa.String(), nullable=False, server_default=default))
    op.add_column("operatortoken", sa.Column("models", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("device", sa.Column("settings", sa.JSON(), nullable=True))
    for name in ("began_at", "ended_at"):
        op.add_column("alert", sa.Column(name, sa.DateTime(), nullable=True))
    _move_settings()
    _begin_histories()
    _name_subjects()


def _table(name: str) -> sa.Table:
    return sa.Table(name, sa.MetaData(), autoload_with=op.get_bind())


def _texts(*names: str) -> Iterator[sa.Column[str]]:
    return (sa.Column(name, sa.String(), nullable=False) for name in names)


def _move_settings() -> None:
    settings = op.create_table(
        "setting",
        sa.Column("id", INTEGER, primary_key=True),
        *_texts("kind", "name", "label", "selector", "who"),
        sa.Column("spec_json", sa.String(), nullable=True),
        sa.Column("adopted", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sqlite_autoincrement=True,
    )
    more = {"label": "", "who": "", "created_at": datetime.now(timezone.utc).replace(tzinfo=None)}
    op.bulk_insert(settings, [{**row, **more} for row in op.get_bind().execute(_table("duty").select()).mappings()])
    op.drop_table("duty")


def _begin_histories() -> None:
    changes = op.create_table(
        "change",
        sa.Column("id", INTEGER, primary_key=True),
        sa.Column("device_id", sa.String(), sa.ForeignKey("device.id"), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        *_texts("kind", "subject", "value", "who"),
        sa.Column("rollout_id", INTEGER, nullable=True),
        sqlite_autoincrement=True,
    )
    op.create_index("changes_of_device", "change", ["device_id", "kind", "subject", "at"])
    op.create_index("ix_change_at", "change", ["at"])
    names = ("device_id", "at", "kind", "subject", "value", "rollout_id")
    op.bulk_insert(changes, [dict(zip(names, row, strict=True), who="") for row in _known_changes()])


def _known_changes() -> Iterator[tuple[Any, ...]]:
    """Take what the stored events, rollouts and reports still say."""
    database = op.get_bind()
    records, targets, rollouts, versions = map(_table, ("storedrecord", "target", "rollout", "modelversion"))
    for row in database.execute(records.select().where(records.c.kind == "event")):
        if row.body.get("event") == "activated" and row.model and isinstance(row.body.get("version"), int):
            at = datetime.fromtimestamp(row.at, timezone.utc).replace(tzinfo=None)
            yield row.device_id, at, "model", row.model, str(row.body["version"]), None
    given = sa.select(targets.c.device_id, rollouts.c.created_at, versions.c.name, versions.c.version, rollouts.c.id)
    given = (
        given.select_from(targets)
        .join(rollouts, rollouts.c.id == targets.c.rollout_id)
        .join(versions, versions.c.id == rollouts.c.version_id)
    )
    for device, at, name, version, rollout in database.execute(given.where(targets.c.generation > 0)):
        yield device, at, "assigned", name, str(version), rollout
    for device in database.execute(_table("device").select()):
        yield device.id, device.enrolled_at, "enrolment", "", "enrolled", None
        seen, report = device.last_seen or device.enrolled_at, json.loads(device.report_json or "{}")
        for name, status in report.get("models", {}).items():
            if status.get("engine"):
                yield device.id, seen, "model", name, str(status["version"]), None
        if version := report.get("agent_version"):
            yield device.id, seen, "agent", "", version.replace("\0", ""), None
        if device.revoked_at:
            yield device.id, device.revoked_at, "enrolment", "", "revoked", None


def _name_subjects() -> None:
    database, entries = op.get_bind(), _table("auditentry")
    for entry in database.execute(sa.select(entries.c.id, entries.c.action, entries.c.detail)).all():
        found = [f"{kind}:{name}" for kind, name in re.findall(r"/(device|model)s/([\w.-]+)", entry.action)]
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            body = json.loads(entry.detail)
            named = body["name" if entry.action.endswith("/models") else "model"]
            found += [f"model:{name}" for name in re.findall(r"^([\w.-]+)(?::|$)", named)]  # it may have been refused
        if found:
            database.execute(entries.update().where(entries.c.id == entry.id).values(subjects=f" {' '.join(found)} "))

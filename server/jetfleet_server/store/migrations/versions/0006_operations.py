"""Let a rollout carry an action, an upgrade or a rebuild, and turn the stored rebuilds into such rollouts."""

import json
import secrets
from collections import defaultdict
from datetime import timezone
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
OPEN = ("pending", "queued")


def upgrade() -> None:
    _let_version_be_null()
    for name, kind in (("operation_json", sa.String()), ("file_sha256", sa.String()), ("rebuild", INTEGER)):
        op.add_column("rollout", sa.Column(name, kind, nullable=True))
    for name in ("file_sha256", "rebuild"):
        op.create_index(f"ix_rollout_{name}", "rollout", [name])
    op.create_table(
        "agentrelease",
        sa.Column("id", INTEGER, primary_key=True),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("version", "name", "sha256")),
        sa.Column("size", INTEGER, nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sqlite_autoincrement=True,
    )
    _fold_rebuilds()
    op.drop_table("rebuildtarget")
    op.drop_table("rebuild")


def _table(name: str) -> sa.Table:
    return sa.Table(name, sa.MetaData(), autoload_with=op.get_bind())


def _let_version_be_null() -> None:
    if op.get_bind().dialect.name != "sqlite":
        op.alter_column("rollout", "version_id", nullable=True)
        return
    # SQLite must make the table anew, and forgives the rows that refer to it only if theirs are inserted again.
    table = _table("rollout")
    table.c.version_id.nullable, table.dialect_kwargs["sqlite_autoincrement"] = True, True
    op.execute("PRAGMA defer_foreign_keys=ON")
    op.execute("CREATE TABLE rollout_before AS SELECT * FROM rollout")
    op.drop_table("rollout")
    table.create(op.get_bind())
    op.execute("INSERT INTO rollout SELECT * FROM rollout_before")
    op.drop_table("rollout_before")


def _fold_rebuilds() -> None:
    database, rollouts, targets, old = op.get_bind(), _table("rollout"), _table("target"), _table("rebuildtarget")
    for rebuild in database.execute(_table("rebuild").select().order_by("id")).all():
        by_device, since = defaultdict(list), rebuild.created_at.replace(tzinfo=timezone.utc).timestamp()
        for row in database.execute(old.select().where(old.c.rebuild_id == rebuild.id)).all():
            by_device[row.device_id].append(row)
        state = _first_of({row.state for rows in by_device.values() for row in rows})
        state = "running" if state in OPEN else state
        policy = {
            "max_failures": "100%",
            "max_downloads": rebuild.at_once,
            "offline_grace_s": 0,
            "deadline_s": 366 * 86400,
        }
        values = {
            "operation_json": json.dumps({"id": secrets.token_hex(8), "kind": "rebuild", "name": "all"}),
            "policy_json": json.dumps(policy),
            "run_json": json.dumps({"state": state, "since": since, "reversible": False}),
            "finished_at": None if state == "running" else rebuild.created_at,
        }
        same = {"rebuild": rebuild.id, "created_at": rebuild.created_at, "selector": "", "standing": False}
        added = rollouts.insert().values(state=state, is_pin=False, **values, **same).returning(rollouts.c.id)
        number = database.execute(added).scalar_one()
        for device, rows in by_device.items():
            database.execute(targets.insert().values(rollout_id=number, **_target(device, rows, since)))


def _target(device: str, rows: list[Any], since: float) -> dict[str, Any]:
    state = _first_of({row.state for row in rows})
    member = {
        "device": device,
        "state": state,
        "phase": None if state == "queued" else "serve",
        "since": since,
        "engines": {row.model: {"state": row.state, "failure": row.failure} for row in rows},
        "failure": next((row.failure for row in rows if row.failure and state == "failed"), None),
    }
    generation = max(row.generation for row in rows)
    stored = {"state": state, "open": state in OPEN, "member_json": json.dumps(member), "generation": generation}
    return {"device_id": device, **stored}


def _first_of(states: set[str]) -> str:
    return next((state for state in (*OPEN, "failed", "superseded") if state in states), "succeeded")

"""Add test sets and scores, captured frames, the baselines for drift, and rollouts of several models."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    def column(name: str, kind: sa.types.TypeEngine, refers_to: str = "", key: bool = False) -> sa.Column:  # type: ignore[type-arg]
        return sa.Column(name, kind, *[sa.ForeignKey(refers_to)] * bool(refers_to), primary_key=key, nullable=False)

    op.create_table(
        "testset",
        column("id", INTEGER, key=True),
        column("model", sa.String()),
        column("current", sa.Boolean()),
        column("facts_json", sa.String()),
        sqlite_autoincrement=True,
    )
    for table, content in (
        ("score", column("evaluation_json", sa.String())),
        ("picturescores", column("scores", sa.JSON())),
    ):
        op.create_table(
            table,
            column("test_set_id", INTEGER, "testset.id", key=True),
            column("version_id", INTEGER, "modelversion.id", key=True),
            content,
        )
    op.create_table(
        "capture",
        column("id", INTEGER, key=True),
        column("device_id", sa.String(), "device.id"),
        column("model", sa.String()),
        column("at", sa.Double()),
        column("received_at", sa.Double()),
        column("size", INTEGER),
        column("captured_json", sa.String()),
        column("jpeg", sa.LargeBinary()),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "baseline",
        column("device_id", sa.String(), "device.id", key=True),
        column("model", sa.String(), key=True),
        column("changed_at", sa.Double()),
        column("hours_json", sa.String()),
    )
    for table, name in (
        ("testset", "model"),
        ("capture", "model"),
        ("capture", "received_at"),
        ("baseline", "changed_at"),
    ):
        op.create_index(f"ix_{table}_{name}", table, [name])
    op.create_index("captures_by_size", "capture", ["device_id", "size"])
    op.add_column("assignment", sa.Column("scores", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("assignment", sa.Column("together", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("rollout", sa.Column("leader_id", INTEGER, nullable=True))
    op.create_index("ix_rollout_leader_id", "rollout", ["leader_id"])

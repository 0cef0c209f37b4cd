"""First tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None
INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "alertrule",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("selector", sa.String(), nullable=False),
        sa.Column("threshold", sa.Float(), nullable=True),
        sa.Column("after_s", sa.Float(), nullable=True),
        sa.Column("off", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "auditentry",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("time", sa.DateTime(), nullable=False),
        sa.Column("who", sa.String(), nullable=False),
        sa.Column("address", sa.String(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("detail", sa.String(), nullable=False),
        sa.Column("status", INTEGER, nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_auditentry_time"), "auditentry", ["time"], unique=False)
    op.create_table(
        "device",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("shard", INTEGER, nullable=False),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("serial", sa.String(), nullable=True),
        sa.Column("certificate", sa.String(), nullable=False),
        sa.Column("earlier_certificates", sa.String(), nullable=False),
        sa.Column("trusted_keys", sa.JSON(), nullable=False),
        sa.Column("revoked_at", sa.DateTime(), nullable=True),
        sa.Column("enrolled_at", sa.DateTime(), nullable=False),
        sa.Column("epoch", INTEGER, nullable=False),
        sa.Column("generation", INTEGER, nullable=False),
        sa.Column("told_generation", INTEGER, nullable=False),
        sa.Column("ahead_epoch", INTEGER, nullable=True),
        sa.Column("ahead_json", sa.String(), nullable=True),
        sa.Column("runs", sa.JSON(), nullable=False),
        sa.Column("faults", sa.JSON(), nullable=False),
        sa.Column("session", sa.String(), nullable=True),
        sa.Column("last_seen", sa.DateTime(), nullable=True),
        sa.Column("held_epoch", INTEGER, nullable=False),
        sa.Column("held_generation", INTEGER, nullable=False),
        sa.Column("report_json", sa.String(), nullable=True),
        sa.Column("fingerprint", sa.String(), nullable=True),
        sa.Column("usable", sa.Boolean(), nullable=False),
        sa.Column("serving", sa.JSON(), nullable=False),
        sa.Column("platform_facts", sa.JSON(), nullable=False),
        sa.Column("unsettled", sa.Boolean(), nullable=False),
        sa.Column("telemetry", sa.JSON(), nullable=False),
        sa.Column("vitals_json", sa.String(), nullable=False),
        sa.Column("records_dropped", INTEGER, nullable=False),
        sa.Column("dropped_at", sa.DateTime(), nullable=True),
        sa.Column("bytes_up", INTEGER, nullable=False),
        sa.Column("bytes_down", INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_device_serial"), "device", ["serial"], unique=False)
    op.create_index(op.f("ix_device_unsettled"), "device", ["unsettled"], unique=False)
    op.create_table(
        "duty",
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("selector", sa.String(), nullable=False),
        sa.Column("spec_json", sa.String(), nullable=False),
        sa.Column("adopted", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("kind", "name"),
    )
    op.create_table(
        "enrolmentgrant",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("uses_left", INTEGER, nullable=False),
        sa.Column("replaces", sa.String(), nullable=True),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "fleet",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("telemetry_interval_s", sa.Float(), nullable=False),
        sa.Column("settings_digest", sa.String(), nullable=False),
        sa.Column("held", sa.Boolean(), nullable=False),
        sa.Column("last_turn", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "modelversion",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("version", INTEGER, nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("manifest_json", sa.String(), nullable=False),
        sa.Column("survey_json", sa.String(), nullable=False),
        sa.Column("warnings", sa.JSON(), nullable=False),
        sa.Column("pruned", sa.Boolean(), nullable=False),
        sa.Column("has_files", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("one_of_each_version", "modelversion", ["name", "version"], unique=True)
    op.create_table(
        "operatortoken",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=True),
        sa.Column("revoked_at", sa.DateTime(), nullable=True),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "patch",
        sa.Column("target", sa.String(), nullable=False),
        sa.Column("source", sa.String(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=True),
        sa.Column("size", INTEGER, nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("target", "source"),
    )
    op.create_index(op.f("ix_patch_sha256"), "patch", ["sha256"], unique=False)
    op.create_table(
        "rebuild",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("at_once", INTEGER, nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "removal",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("selector", sa.String(), nullable=False),
        sa.Column("after", INTEGER, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "revokedcertificate",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("certificate", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "silence",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("kind", sa.String(), nullable=True),
        sa.Column("selector", sa.String(), nullable=False),
        sa.Column("until", sa.DateTime(), nullable=False),
        sa.Column("who", sa.String(), nullable=False),
        sa.Column("reason", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "webhook",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("url", sa.String(), nullable=False),
        sa.Column("secret", sa.String(), nullable=False),
        sa.Column("last_error", sa.String(), nullable=True),
        sa.Column("delivered_at", sa.DateTime(), nullable=True),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "alert",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("message", sa.String(), nullable=False),
        sa.Column("fired_at", sa.DateTime(), nullable=False),
        sa.Column("cleared_at", sa.DateTime(), nullable=True),
        sa.Column("silenced", sa.Boolean(), nullable=False),
        sa.Column("announced", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_alert_announced"), "alert", ["announced"], unique=False)
    op.create_index(op.f("ix_alert_cleared_at"), "alert", ["cleared_at"], unique=False)
    op.create_index(op.f("ix_alert_device_id"), "alert", ["device_id"], unique=False)
    op.create_table(
        "delivery",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("webhook", sa.String(), nullable=False),
        sa.Column("notice", sa.String(), nullable=False),
        sa.Column("body", sa.String(), nullable=False),
        sa.Column("attempts", INTEGER, nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("due_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(
            ["webhook"],
            ["webhook.name"],
        ),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_delivery_webhook"), "delivery", ["webhook"], unique=False)
    op.create_table(
        "hour",
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("start", sa.DateTime(), nullable=False),
        sa.Column("figures", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.PrimaryKeyConstraint("device_id", "start"),
    )
    op.create_index(op.f("ix_hour_start"), "hour", ["start"], unique=False)
    op.create_table(
        "modelfile",
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("version_id", INTEGER, nullable=False),
        sa.ForeignKeyConstraint(
            ["version_id"],
            ["modelversion.id"],
        ),
        sa.PrimaryKeyConstraint("sha256", "version_id"),
    )
    op.create_table(
        "rebuildtarget",
        sa.Column("rebuild_id", INTEGER, nullable=False),
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("generation", INTEGER, nullable=False),
        sa.Column("failure", sa.JSON(), nullable=True),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.ForeignKeyConstraint(
            ["rebuild_id"],
            ["rebuild.id"],
        ),
        sa.PrimaryKeyConstraint("rebuild_id", "device_id", "model"),
    )
    op.create_index(op.f("ix_rebuildtarget_state"), "rebuildtarget", ["state"], unique=False)
    op.create_table(
        "rollout",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("version_id", INTEGER, nullable=False),
        sa.Column("selector", sa.String(), nullable=False),
        sa.Column("policy_json", sa.String(), nullable=False),
        sa.Column("run_json", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("standing", sa.Boolean(), nullable=False),
        sa.Column("is_pin", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("finished_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(
            ["version_id"],
            ["modelversion.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_rollout_standing"), "rollout", ["standing"], unique=False)
    op.create_index(op.f("ix_rollout_state"), "rollout", ["state"], unique=False)
    op.create_table(
        "storedrecord",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=True),
        sa.Column("stream", sa.String(), nullable=False),
        sa.Column("sequence", INTEGER, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("received_at", sa.Double(), nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_storedrecord_kind"), "storedrecord", ["kind"], unique=False)
    op.create_index("records_by_age", "storedrecord", ["kind", "received_at"], unique=False)
    op.create_index("records_of_device", "storedrecord", ["device_id", "kind", "id"], unique=False)
    op.create_table(
        "stream",
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("sequence", INTEGER, nullable=False),
        sa.Column("heard_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.PrimaryKeyConstraint("device_id", "id"),
    )
    op.create_table(
        "timingcache",
        sa.Column("fingerprint", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.PrimaryKeyConstraint("fingerprint", "model"),
    )
    op.create_index(op.f("ix_timingcache_device_id"), "timingcache", ["device_id"], unique=False)
    op.create_table(
        "visit",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("token", sa.String(), nullable=False),
        sa.Column("is_link", sa.Boolean(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(
            ["token"],
            ["operatortoken.digest"],
        ),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "assignment",
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("version_id", INTEGER, nullable=False),
        sa.Column("rollout_id", INTEGER, nullable=False),
        sa.Column("phase", sa.String(), nullable=False),
        sa.Column("window", sa.String(), nullable=True),
        sa.Column("rollback", sa.Boolean(), nullable=False),
        sa.Column("rebuild", INTEGER, nullable=False),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.ForeignKeyConstraint(
            ["rollout_id"],
            ["rollout.id"],
        ),
        sa.ForeignKeyConstraint(
            ["version_id"],
            ["modelversion.id"],
        ),
        sa.PrimaryKeyConstraint("device_id", "model"),
    )
    op.create_index(op.f("ix_assignment_model"), "assignment", ["model"], unique=False)
    op.create_index(op.f("ix_assignment_rollout_id"), "assignment", ["rollout_id"], unique=False)
    op.create_table(
        "note",
        sa.Column("id", INTEGER, nullable=False),
        sa.Column("rollout_id", INTEGER, nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("who", sa.String(), nullable=False),
        sa.Column("text", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(
            ["rollout_id"],
            ["rollout.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_note_rollout_id"), "note", ["rollout_id"], unique=False)
    op.create_table(
        "pin",
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("rollout_id", INTEGER, nullable=True),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.ForeignKeyConstraint(
            ["rollout_id"],
            ["rollout.id"],
        ),
        sa.PrimaryKeyConstraint("device_id", "model"),
    )
    op.create_table(
        "target",
        sa.Column("rollout_id", INTEGER, nullable=False),
        sa.Column("device_id", sa.String(), nullable=False),
        sa.Column("member_json", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("open", sa.Boolean(), nullable=False),
        sa.Column("generation", INTEGER, nullable=False),
        sa.Column("previous_version_id", INTEGER, nullable=True),
        sa.Column("previous_rollout_id", INTEGER, nullable=True),
        sa.ForeignKeyConstraint(
            ["device_id"],
            ["device.id"],
        ),
        sa.ForeignKeyConstraint(
            ["rollout_id"],
            ["rollout.id"],
        ),
        sa.PrimaryKeyConstraint("rollout_id", "device_id"),
    )
    op.create_index(op.f("ix_target_device_id"), "target", ["device_id"], unique=False)
    op.create_index(op.f("ix_target_open"), "target", ["open"], unique=False)

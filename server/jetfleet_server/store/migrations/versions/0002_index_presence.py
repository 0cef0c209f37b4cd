"""Index presence."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    with op.batch_alter_table("device", schema=None) as batch_op:
        batch_op.create_index("presence_of_devices", ["id", "session", "revoked_at"], unique=False)

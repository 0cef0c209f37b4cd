"""Record in each stored version the resize filter that it was checked with."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    database = op.get_bind()
    for number, text in database.execute(sa.text("SELECT id, manifest_json FROM modelversion")).all():
        manifest = json.loads(text)
        if preprocessing := manifest.get("task", {}).get("preprocessing"):
            preprocessing.setdefault("filter", "pillow")
            database.execute(
                sa.text("UPDATE modelversion SET manifest_json = :text WHERE id = :id"),
                {"text": json.dumps(manifest), "id": number},
            )

"""Write the migration that brings the server's schema up to its tables: new_migration.py "what it adds"."""

import subprocess
import sys
import tempfile
from pathlib import Path

from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext

from jetfleet_server.store.database import MIGRATIONS, SCHEMA, Database

TEMPLATE = '''"""{title}."""

import sqlalchemy as sa
from alembic import op

revision = "{revision:04d}"
down_revision = {previous}


def upgrade() -> None:
{body}
'''
# Migrations name plain SQL types, so that they keep working when the tables' own types change.
PLAIN_TYPES = {"sqlmodel.sql.sqltypes.AutoString": "sa.String", "jetfleet_server.store.tables.Utc": "sa.DateTime"}


def main(title: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, Database(Path(scratch, "db")).engine.connect() as connection:
        operations = produce_migrations(MigrationContext.configure(connection), SCHEMA).upgrade_ops
    if operations is None or operations.is_empty():
        sys.exit("The migrations already match the tables.")
    body = "\n".join(
        line for line in render_python_code(operations, render_as_batch=True).splitlines() if "###" not in line
    )
    for ours, plain in PLAIN_TYPES.items():
        body = body.replace(ours, plain)
    number = len(list(MIGRATIONS.glob("versions/*.py"))) + 1
    path = MIGRATIONS / "versions" / f"{number:04d}_{title.lower().replace(' ', '_')}.py"
    previous = f'"{number - 1:04d}"' if number > 1 else None
    path.write_text(TEMPLATE.format(title=title.capitalize(), revision=number, previous=previous, body=body))
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)
    print(path)


if __name__ == "__main__":
    main(sys.argv[1])

"""Write the migration that brings the server's schema up to its tables: new_migration.py "what it adds"."""

import subprocess
import sys
import tempfile
from pathlib import Path

from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext

from jetfleet_server.store.database import MIGRATIONS, Database
from jetfleet_server.store.tables import SCHEMA

TEMPLATE = '''"""{title}."""

import sqlalchemy as sa
from alembic import op

revision = "{revision:04d}"
down_revision = {previous}
INTEGER = {integer}


def upgrade() -> None:
{body}
'''
INTEGER = "sa.BigInteger().with_variant(sa.Integer(), 'sqlite')"
# Migrations name plain SQL types, so that they keep working when the tables' own types change.
PLAIN_TYPES = {
    "sqlmodel.sql.sqltypes.AutoString": "sa.String",
    "jetfleet_server.store.tables.base.Utc": "sa.DateTime",
    "jetfleet_server.store.tables.base.Epoch": "sa.Double",
}


def main(title: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, Database(Path(scratch, "db")).engine.connect() as connection:
        operations = produce_migrations(MigrationContext.configure(connection), SCHEMA).upgrade_ops
    if operations is None or operations.is_empty():
        sys.exit("The migrations already match the tables.")
    number = len(list(MIGRATIONS.glob("versions/*.py"))) + 1
    code = render_python_code(operations, render_as_batch=number > 1)  # SQLite alters a table by copying it
    body = "\n".join(line for line in code.splitlines() if "###" not in line).replace(INTEGER, "INTEGER")
    for ours, plain in PLAIN_TYPES.items():
        body = body.replace(ours, plain)
    path = MIGRATIONS / "versions" / f"{number:04d}_{title.lower().replace(' ', '_')}.py"
    previous = f'"{number - 1:04d}"' if number > 1 else None
    path.write_text(
        TEMPLATE.format(title=title.capitalize(), revision=number, previous=previous, integer=INTEGER, body=body)
    )
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)
    print(path)


if __name__ == "__main__":
    main(sys.argv[1])

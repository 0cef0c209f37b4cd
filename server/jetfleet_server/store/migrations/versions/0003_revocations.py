"""Keep every kind of revocation in one list."""

import sqlalchemy as sa
from alembic import op
from cryptography import x509

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    def column(query: str) -> list[str]:
        return list(op.get_bind().scalars(sa.text(query)))

    entries = {f"device:{name}" for name in column("SELECT id FROM device WHERE revoked_at IS NOT NULL")}
    entries |= {
        f"operator:{key[:32]}" for key in column("SELECT digest FROM operatortoken WHERE revoked_at IS NOT NULL")
    }
    for text in column("SELECT certificate FROM revokedcertificate"):
        entries |= {f"certificate:{each.serial_number:x}" for each in x509.load_pem_x509_certificates(text.encode())}
    table = op.create_table("revocation", sa.Column("entry", sa.String(), primary_key=True))
    op.bulk_insert(table, [{"entry": entry} for entry in sorted(entries)])
    op.drop_table("revokedcertificate")
    op.add_column("device", sa.Column("revocations", sa.String(), nullable=True))

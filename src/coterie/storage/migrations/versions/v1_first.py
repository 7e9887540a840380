"""Sessions, journals, runs and files."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

Text = sa.String().with_variant(sa.String(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "sessions",
        sa.Column("id", Text, primary_key=True),
        *(sa.Column(name, Text, nullable=False) for name in ("user_id", "agent")),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("delegated", "active", "working")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("created_at", "epoch", "start_seq")),
        sa.Column("owner", Text),
        sa.Column("strikes", sa.Integer, nullable=False),
        sa.Column("header", sa.LargeBinary, nullable=False),
        sa.Index("sessions_by_user", "user_id", "delegated", "created_at", "id"),
    )
    active = sa.column("active") == sa.true()
    op.create_index("sessions_active", "sessions", ["owner"], sqlite_where=active, postgresql_where=active)
    op.create_table(
        "entries",
        sa.Column("session_id", Text, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("run_id", Text, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "runs",
        sa.Column("id", Text, primary_key=True),
        *(sa.Column(name, Text, nullable=False) for name in ("user_id", "agent")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("created_at", "first_seq", "last_seq")),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.Index("runs_by_user", "user_id", "created_at", "id"),
        sa.Index("runs_by_agent", "user_id", "agent", "created_at", "id"),
    )
    op.create_table(
        "blobs",
        sa.Column("digest", Text, primary_key=True),
        sa.Column("piece", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "files",
        *(sa.Column(name, Text, primary_key=True) for name in ("agent_id", "path")),
        sa.Column("digest", Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("applied", Text),
    )

"""The first format."""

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
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("delegated", "shared", "active", "working")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("created_at", "epoch", "start_seq")),
        sa.Column("owner", Text),
        sa.Column("strikes", sa.Integer, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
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
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("created_at", "first_seq", "last_seq", "tokens")),
        sa.Column("root", Text),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.Column("shared", sa.Boolean, nullable=False),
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
        *(sa.Column(name, Text, primary_key=True) for name in ("owner", "path")),
        sa.Column("digest", Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("applied", Text),
    )
    in_a_tree = sa.column("root").is_not(None)
    op.create_index("runs_by_root", "runs", ["root", "tokens"], sqlite_where=in_a_tree, postgresql_where=in_a_tree)
    shared = sa.column("shared") == sa.true()
    for table in ("sessions", "runs"):
        order = ["agent", "created_at", "id"]
        op.create_index(f"{table}_shared", table, order, sqlite_where=shared, postgresql_where=shared)
    op.create_table(
        "versions",
        *(sa.Column(name, Text, primary_key=True) for name in ("owner", "path")),
        sa.Column("version", sa.Integer, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    _listed(
        "proposals",
        ("user_id", "agent"),
        ("shared", "pending"),
        sa.Index("proposals_by_user", "user_id", "pending", "created_at"),
        sa.Index("proposals_shared", "shared", "pending", "created_at"),
    )
    _listed(
        "audit",
        ("actor", "agent"),
        ("refused",),
        sa.Index("audit_by_time", "created_at", "id"),
        sa.Index("audit_by_actor", "actor", "created_at"),
        sa.Index("audit_by_agent", "agent", "created_at"),
    )
    _listed(
        "meetings",
        ("user_id",),
        ("shared", "active"),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("version", "tended_at")),
        sa.Index("meetings_by_user", "user_id", "created_at"),
        sa.Index("meetings_shared", "shared", "created_at"),
        sa.Index("meetings_active", "active"),
    )
    counts = ("calls", "input_tokens", "output_tokens", "unpriced_calls")
    op.create_table(
        "spend",
        *(
            sa.Column(name, Text, primary_key=True)
            for name in ("day", "agent", "person", "department", "model", "host")
        ),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
        sa.Column("known_cost_usd", sa.Double, nullable=False),
    )
    op.create_table(
        "leases",
        *(sa.Column(name, Text, primary_key=True) for name in ("budget", "period", "host")),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("used", "granted")),
    )


def _listed(table: str, texts: tuple[str, ...], flags: tuple[str, ...], *more: sa.schema.SchemaItem) -> None:
    """A table of messages that are listed by time."""
    op.create_table(
        table,
        sa.Column("id", Text, primary_key=True),
        *(sa.Column(name, Text, nullable=False) for name in texts),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in flags),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        *more,
    )

"""The tables of the records. A change here needs a migration in migrations/versions."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, String, Table, true

metadata = MetaData()

# Compared by bytes on both databases, so that ranges and pages agree with Python's order.
Text = String().with_variant(String(collation="C"), "postgresql")

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("delegated", Boolean, nullable=False),
    # It is in the agent's shared history.
    Column("shared", Boolean, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    # Raised by whoever takes the session. Every append checks it.
    Column("epoch", BigInteger, nullable=False),
    Column("owner", Text),
    # It has an owner or an unfinished run. With no owner, this is the outbox of wake-ups.
    Column("active", Boolean, nullable=False),
    # Its run is doing something, as opposed to waiting.
    Column("working", Boolean, nullable=False),
    # Hosts that died under it since it last made progress.
    Column("strikes", Integer, nullable=False),
    # The entries before this one are not needed to go on.
    Column("start_seq", BigInteger, nullable=False),
    Index("sessions_by_user", "user_id", "delegated", "created_at", "id"),
)
is_active = sessions.c.active == true()
Index("sessions_active", sessions.c.owner, sqlite_where=is_active, postgresql_where=is_active)

entries = Table(
    "entries",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    # The epoch under which it was written.
    Column("epoch", BigInteger, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

# Derived from the journal, and written in the same transaction.
runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("shared", Boolean, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    # Null for the top of a tree.
    Column("root", Text),
    Column("tokens", BigInteger, nullable=False),
    Column("first_seq", BigInteger, nullable=False),
    Column("last_seq", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("runs_by_user", "user_id", "created_at", "id"),
    Index("runs_by_agent", "user_id", "agent", "created_at", "id"),
)

in_a_tree = runs.c.root.is_not(None)
Index("runs_by_root", runs.c.root, runs.c.tokens, sqlite_where=in_a_tree, postgresql_where=in_a_tree)
for table in (sessions, runs):
    shared = table.c.shared == true()
    order = (table.c.agent, table.c.created_at, table.c.id)
    Index(f"{table.name}_shared", *order, sqlite_where=shared, postgresql_where=shared)

# Content by SHA-256, in pieces of limits.CHUNK_BYTES.
blobs = Table(
    "blobs",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("piece", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# The files under workspace/ and users/, and the entries of memory.
files = Table(
    "files",
    metadata,
    # The id of an agent, or of a tier of memory.
    Column("owner", Text, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    # What `apply` last put there. If it differs from `digest`, the file has changed since.
    Column("applied", Text),
)

versions = Table(
    "versions",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

proposals = Table(
    "proposals",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("shared", Boolean, nullable=False),
    Column("pending", Boolean, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("proposals_by_user", "user_id", "pending", "created_at"),
    Index("proposals_shared", "shared", "pending", "created_at"),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", BigInteger, nullable=False),
    Column("actor", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("refused", Boolean, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("audit_by_time", "created_at", "id"),
    Index("audit_by_actor", "actor", "created_at"),
    Index("audit_by_agent", "agent", "created_at"),
)

# Each host writes only rows of its own, and writes totals, so that nothing is contended and a repeat is harmless.
spend = Table(
    "spend",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("day", "agent", "person", "department", "model", "host")),
    *(
        Column(name, BigInteger, nullable=False)
        for name in ("calls", "input_tokens", "output_tokens", "unpriced_calls")
    ),
    Column("known_cost_usd", Double, nullable=False),
)

# What each host has used of a budget, and may use. The row without a host has what was spent before the budget was set.
leases = Table(
    "leases",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("budget", "period", "host")),
    Column("used", Double, nullable=False),
    Column("granted", Double, nullable=False),
)

meetings = Table(
    "meetings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("shared", Boolean, nullable=False),
    Column("active", Boolean, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Column("version", BigInteger, nullable=False),
    # When a replica last said that it is driving it, in seconds.
    Column("tended_at", BigInteger, nullable=False),
    Index("meetings_by_user", "user_id", "created_at"),
    Index("meetings_shared", "shared", "created_at"),
    Index("meetings_active", "active"),
)

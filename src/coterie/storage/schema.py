"""The tables of the records. A change here needs a migration in migrations/versions."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, MetaData, String, Table, true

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
    Column("created_at", BigInteger, nullable=False),
    Column("header", LargeBinary, nullable=False),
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
    Column("created_at", BigInteger, nullable=False),
    Column("first_seq", BigInteger, nullable=False),
    Column("last_seq", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("runs_by_user", "user_id", "created_at", "id"),
    Index("runs_by_agent", "user_id", "agent", "created_at", "id"),
)

# Content by SHA-256, in pieces of limits.CHUNK_BYTES.
blobs = Table(
    "blobs",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("piece", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# The files under workspace/ and users/.
files = Table(
    "files",
    metadata,
    Column("agent_id", Text, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    # What `apply` last put there. If it differs from `digest`, the file has changed since.
    Column("applied", Text),
)

"""The registry's store: a small subset of etcd's model."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Protocol

# etcd's defaults are 128 operations and 1.5 MiB for a request. Both adapters refuse past these.
MAX_OPERATIONS = 128
MAX_BYTES = 1_400_000


@dataclass(frozen=True, slots=True)
class Item:
    key: str
    value: bytes
    revision: int
    """The store's revision when the key was last written."""


@dataclass(frozen=True, slots=True)
class Changes:
    values: dict[str, bytes | None]
    """None marks a deletion."""
    revision: int
    snapshot: bool = False
    """These values are all that there is under the prefix."""


class KeyValueStore(Protocol):
    """Reads are linearizable. A call raises CoterieError(UNAVAILABLE) within seconds if the store is out of reach."""

    async def get(self, key: str) -> Item | None: ...

    async def range(self, prefix: str, *, after: str = "", limit: int = 0) -> list[Item]:
        """The keys under `prefix` that sort after the key `after`, in byte order. A limit of 0 means all."""

    async def swap(self, expect: Mapping[str, int], write: Mapping[str, bytes | None], *, lease: int = 0) -> int | None:
        """Writes everything at once if each expected key has that revision (0: absent).

        Returns the new revision, or None if an expectation failed. A value of None deletes its key.
        With `lease`, the keys written vanish when it ends; an ended lease raises NOT_FOUND.
        After UNAVAILABLE the write may or may not have happened.
        """

    def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        """Yields a snapshot, then every later change in order, never splitting a swap.

        Rides through outages without raising, and yields a new snapshot if it could not keep up.
        """

    async def grant(self, seconds: int) -> int:
        """Starts a lease that ends unless it is renewed every `seconds` (at least 2)."""

    async def renew(self, lease: int) -> bool:
        """False if the lease has ended."""

    async def revoke(self, lease: int) -> None:
        """Ends a lease, if it has not ended."""

    async def close(self) -> None: ...


def check_size(expect: Mapping[str, int], write: Mapping[str, bytes | None]) -> None:
    size = sum(len(key) + len(value or b"") for key, value in write.items())
    if max(len(expect), len(write)) > MAX_OPERATIONS or size > MAX_BYTES:
        raise ValueError(f"a swap of {len(write)} keys and {size} bytes is too large")

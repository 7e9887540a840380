"""Content stored by its SHA-256. Whoever holds a digest can read it, so callers check rights first."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from typing import Any

from async_lru import alru_cache
from sqlalchemy import Connection, bindparam, select

from coterie.internal.v1.registry_pb2 import Manifest
from coterie.limits import CHUNK_BYTES, MB
from coterie.storage.database import Database, in_lists
from coterie.storage.schema import blobs
from coterie.v1.files_pb2 import File

# Large files take several short transactions, so that journals can commit between them.
_TRANSACTION_BYTES = 2 * MB
_PIECE = select(blobs.c.data).where(blobs.c.digest == bindparam("digest"), blobs.c.piece == bindparam("piece"))


def digest_of(content: bytes | bytearray) -> str:
    return hashlib.sha256(content).hexdigest()


def manifest_of(files: Iterable[File]) -> tuple[str, bytes]:
    """The digest and content of an agent's list of files. No files have the empty digest."""
    content = Manifest(files=sorted(files, key=lambda file: file.path)).SerializeToString(deterministic=True)
    return digest_of(content) if content else "", content


class Blobs:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert = database.insert(blobs).on_conflict_do_nothing()
        # Content never changes under its digest, so these need no invalidation.
        self.manifest = alru_cache(maxsize=1024)(self._manifest)
        self._cached_piece = alru_cache(maxsize=256)(self._piece)

    async def put(self, contents: Mapping[str, bytes | bytearray]) -> None:
        """Stores contents under their digests. Point at them only after this returns."""
        rows: list[dict[str, Any]] = []
        size = 0
        for digest, content in sorted(contents.items()):
            for piece, start in enumerate(range(0, len(content), CHUNK_BYTES)):
                rows.append({"digest": digest, "piece": piece, "data": bytes(content[start : start + CHUNK_BYTES])})
                size += len(rows[-1]["data"])
                if size >= _TRANSACTION_BYTES:
                    await self._store(rows)
                    rows, size = [], 0
        if rows:
            await self._store(rows)

    async def add(self, content: bytes | bytearray) -> str:
        """Stores one content, and returns its digest."""
        digest = await asyncio.to_thread(digest_of, content) if len(content) > MB else digest_of(content)
        await self.put({digest: content})
        return digest

    async def _store(self, rows: list[dict[str, Any]]) -> None:
        await self._database.write(lambda connection: connection.execute(self._insert, rows))

    async def _piece(self, digest: str, piece: int) -> bytes:
        where = {"digest": digest, "piece": piece}
        data: bytes = await self._database.read(lambda connection: connection.execute(_PIECE, where).scalar_one())
        return data

    async def pieces(self, file: File) -> AsyncIterator[bytes]:
        for piece in range(-(-file.size // CHUNK_BYTES)):
            yield await self._piece(file.digest, piece)

    async def window(self, file: File, start: int, length: int) -> bytes:
        end = min(start + length, file.size)
        first = start // CHUNK_BYTES
        pieces = [await self._cached_piece(file.digest, n) for n in range(first, -(-end // CHUNK_BYTES))]
        return b"".join(pieces)[start - first * CHUNK_BYTES : end - first * CHUNK_BYTES]

    async def whole(self, digests: Collection[str]) -> dict[str, bytes]:
        """The content of each digest, for blobs that are known to be small."""

        def query(connection: Connection) -> dict[str, bytes]:
            found: dict[str, list[bytes]] = {digest: [] for digest in digests}
            for some in in_lists(list(found)):
                rows = select(blobs.c.digest, blobs.c.data).where(blobs.c.digest.in_(some)).order_by(*blobs.primary_key)
                for digest, data in connection.execute(rows):
                    found[digest].append(data)
            return {digest: b"".join(pieces) for digest, pieces in found.items()}

        return await self._database.read(query)

    async def manifests(self, digests: Collection[str]) -> dict[str, dict[str, File]]:
        """For each digest, its files by path, in order."""
        contents = await self.whole(digests)
        if missing := [digest for digest, content in contents.items() if digest and not content]:
            raise LookupError(f"the records lack the file list {missing[0]}; they do not belong to this registry")
        return {d: {file.path: file for file in Manifest.FromString(content).files} for d, content in contents.items()}

    async def _manifest(self, digest: str) -> Mapping[str, File]:
        return (await self.manifests([digest]))[digest] if digest else {}

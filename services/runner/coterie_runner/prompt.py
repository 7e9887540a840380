"""The system prompt. It is the same for all of an agent's sessions, so that providers can cache it."""

from async_lru import alru_cache

from coterie import paths
from coterie.fences import context_block
from coterie.storage.blobs import Blobs
from coterie.v1.agents_pb2 import Agent


class Prompts:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._context = alru_cache(maxsize=256)(self._load_context)

    async def of(self, agent: Agent) -> str:
        """The persona, then each file of config/context/ in the order of its path."""
        spec = agent.spec
        persona = spec.persona or f"You are {spec.name}. {spec.description}".strip()
        return persona + await self._context(agent.files_digest) if agent.files_digest else persona

    async def _load_context(self, files_digest: str) -> str:
        manifest = await self._blobs.manifest(files_digest)
        files = [file for path, file in manifest.items() if path.startswith(paths.CONTEXT)]
        contents = await self._blobs.whole({file.digest for file in files})
        blocks = (context_block(file.path, contents[file.digest]) for file in files)
        return "".join(f"\n\n{block}" for block in blocks if block)

"""Every size limit that users can meet. docs/limits.md lists them."""

KB = 1024
MB = 1024 * KB

NAME_CHARS = 64
DESCRIPTION_CHARS = 4000
PERSONA_BYTES = 256 * KB
SPEC_BYTES = 400 * KB
LIST_ITEMS = 10_000
AGENT_FILE_BYTES = 1 * MB
ORG_FILE_BYTES = 8 * MB
YAML_DEPTH = 16
AGENTS_PER_APPLY = 50_000

FILE_BYTES = 100 * MB
FILES_PER_AGENT = 20_000
CONTEXT_FILE_BYTES = 1 * MB
CONTEXT_BYTES = 5 * MB
PATH_BYTES = 1024
PATH_DEPTH = 32
CHUNK_BYTES = 256 * KB

INPUT_BYTES = 4 * MB
HISTORY_MESSAGES = 10_000
REQUEST_BYTES = 16 * MB
MESSAGE_BYTES = 32 * MB
REQUEST_ID_CHARS = 256
INBOX_RUNS = 100
ANSWER_BYTES = 4 * MB
TOOL_RESULT_BYTES = 64 * KB
TOOL_CALLS_PER_STEP = 128
DELEGATION_DEPTH = 5

DEFAULT_STEPS = 50
MAX_STEPS = 10_000
DEFAULT_SECONDS = 3600
MAX_SECONDS = 7 * 24 * 3600

DEFAULT_PAGE = 100
MAX_PAGE = 1000
TOKENS_PER_PERSON = 200
HOSTS = 256


def size(count: int) -> str:
    """A byte count as people write it."""
    for unit, name in ((MB, "MB"), (KB, "KB")):
        if count >= unit:
            return f"{count / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{count} bytes"

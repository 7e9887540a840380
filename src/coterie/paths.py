"""The paths of an agent's files, the same for tools, the API and `apply`."""

import re
import unicodedata

from coterie import limits
from coterie.errors import invalid
from coterie.names import canonical, quoted

CONTEXT = "config/context/"
SETUP = "config/user-setup.md"
AREAS = ("config", "knowledge", "workspace", "users")
# What editors and systems leave in folders. `apply` neither sends nor prunes it.
LITTER = re.compile(
    r"\.ds_store|thumbs\.db|desktop\.ini|__macosx|\.git|\.gitkeep|\.gitignore|\.gitattributes"
    r"|.*~|\._.*|\.#.*|#.*#|~\$.*|\.~lock\..*|\..*\.sw[op]|.*:zone\.identifier",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def clean(path: str) -> str:
    """The path with single forward slashes. Refuses one that could leave the agent or mislead a terminal."""
    if _CONTROL.search(path):
        raise invalid(f"the path {quoted(path)} has a control character or is not valid Unicode")
    if len(path.encode()) > limits.PATH_BYTES:
        raise invalid(f"the path {quoted(path)} is longer than {limits.PATH_BYTES} bytes")
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    parts = [part for part in parts if part not in ("", ".")]
    if ".." in parts:
        raise invalid(f"the path {quoted(path)} has '..' in it; give it from the agent's root, as in knowledge/a.md")
    if any(len(part.encode()) > limits.PATH_PART_BYTES for part in parts):
        raise invalid(f"a name in the path {quoted(path)} is longer than {limits.PATH_PART_BYTES} bytes")
    if len(parts) > limits.PATH_DEPTH:
        raise invalid(f"the path {quoted(path)} is more than {limits.PATH_DEPTH} levels deep")
    return "/".join(parts)


def resolve(path: str, home: str) -> str:
    """The path from the agent's root, or "" for the root. One outside the areas is in the workspace `home`."""
    parts = clean(path).split("/")
    if parts[0] == "users" and len(parts) > 1:
        parts[1] = canonical(parts[1])
    return "/".join(parts if parts[0] in AREAS or parts == [""] else [home, *parts])


def is_context(path: str) -> bool:
    """Whether a file goes into prompts."""
    parts = path.split("/")
    return parts[0] == "config" or (parts[0] == "users" and parts[2:3] == ["context"])


def own_setup(user: str) -> str:
    return f"users/{user}/context/user-setup.md"


def impersonal(path: str) -> str:
    """As much of a path as others may know."""
    return "/".join(path.split("/")[:2]) + "/..." if path.startswith(("users/", "memory/personal/")) else path


def in_definition(path: str) -> bool:
    """Whether a file belongs to the agent's revisions, as opposed to its workspaces."""
    return path.partition("/")[0] in ("config", "knowledge")


def parents(path: str) -> list[str]:
    """The folders that hold a path, the outermost first."""
    return [path[:index] for index, char in enumerate(path) if char == "/"]


def space_of(path: str) -> str:
    """The area that a path is in, or for a personal one `users/NAME`."""
    return "/".join(path.split("/")[: 2 if path.startswith("users/") else 1])


def place_fault(path: str) -> str | None:
    """Why no file can be at this path, if none can."""
    area, *rest = path.split("/")
    if area == "users":
        fits = len(rest) > 2 and rest[1] in ("workspace", "context")
        return None if fits else f"{path!r} must be inside users/NAME/workspace/ or users/NAME/context/"
    if area == "config":
        fits = path.startswith(CONTEXT) or path == SETUP
        return None if fits else f"{path!r} must be inside config/context/, or be {SETUP}"
    return None if rest and area in AREAS else f"{path!r} must be a file inside config/, knowledge/ or workspace/"


def clash(path: str, other: str) -> str:
    return f"{path!r} cannot be stored beside {other!r}: one name cannot be both a file and a folder"


def context_fault(path: str, content: bytes) -> str | None:
    """Files of context go into prompts, so they must be text."""
    try:
        bad = content.index(0) if b"\0" in content else None
        content.decode()
    except UnicodeDecodeError as error:
        bad = error.start
    if bad is None:
        return None
    line = content.count(b"\n", 0, bad) + 1
    return f"{path} is not UTF-8 text (line {line}); save it as UTF-8, or move it to knowledge/"

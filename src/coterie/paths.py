"""The paths of an agent's files, the same for tools, the API and `apply`."""

import re
import unicodedata

from coterie import limits
from coterie.errors import invalid
from coterie.names import canonical, quoted
from coterie.v1.agents_pb2 import MODE_SHARED, MODE_SHARED_PERSONAL, Mode

CONTEXT = "config/context/"
AREAS = ("config", "knowledge", "workspace", "users")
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
    if len(parts) > limits.PATH_DEPTH:
        raise invalid(f"the path {quoted(path)} is more than {limits.PATH_DEPTH} levels deep")
    return "/".join(parts)


def resolve(path: str, mode: Mode.ValueType, user: str) -> str:
    """The path from the agent's root, or "" for the root. One outside the areas is in the mode's home workspace."""
    parts = clean(path).split("/")
    if parts[0] == "users" and len(parts) > 1:
        parts[1] = canonical(parts[1])
    if parts[0] in AREAS or parts == [""]:
        return "/".join(parts)
    home = "workspace" if mode in (MODE_SHARED, MODE_SHARED_PERSONAL) else f"users/{user}/workspace"
    return "/".join([home, *parts])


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
        fits = path.startswith(CONTEXT) or path == "config/user-setup.md"
        return None if fits else f"{path!r} must be inside config/context/, or be config/user-setup.md"
    return None if rest and area in AREAS else f"{path!r} must be a file inside config/, knowledge/ or workspace/"


def clash(path: str, other: str) -> str:
    return f"{path!r} cannot be stored beside {other!r}: one name cannot be both a file and a folder"

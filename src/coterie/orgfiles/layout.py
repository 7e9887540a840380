"""The names in an organization's folder, and how its entries are listed and opened."""

import os
import unicodedata
from io import BufferedReader

from coterie.names import canonical
from coterie.orgfiles.problems import Report
from coterie.paths import LITTER

ORG_FILE = "org.yaml"
AGENTS = "agents"
AGENT_FILE = "AGENT.md"
AREAS = ("config", "knowledge", "workspace")

Entry = os.DirEntry[str]

_AT_ROOT = {ORG_FILE: ORG_FILE, "org.yml": ORG_FILE, AGENTS: AGENTS}
_IN_AGENT = {name.lower(): name for name in (AGENT_FILE, *AREAS)}
_IN_CONFIG = {name: name for name in ("context", "user-setup.md")}


def standard(parents: tuple[str, ...], name: str) -> str:
    """The usual spelling of an entry, given the standard names of the folders from the root down to it."""
    name = unicodedata.normalize("NFC", name)
    match parents:
        case ():
            return _AT_ROOT.get(name.lower(), name)
        case ("agents",):
            return canonical(name)
        case ("agents", _):
            return _IN_AGENT.get(name.lower(), name)
        case ("agents", _, "config"):
            return _IN_CONFIG.get(name.lower(), name)
    return name


def listing(folder: str, parents: tuple[str, ...], report: Report) -> dict[str, Entry] | None:
    """A folder's entries in the order of their standard names, without litter. None if it cannot be read."""
    try:
        with os.scandir(folder) as scan:
            found = [(standard(parents, each.name), each) for each in scan if not LITTER.fullmatch(each.name)]
    except OSError as error:
        report.unreadable(folder, error)
        return None
    entries: dict[str, Entry] = {}
    for name, entry in sorted(found, key=lambda pair: (pair[0], pair[1].name)):
        if entries.setdefault(name, entry) is not entry:
            report.problem(entry.path, f"this and {entries[name].name!r} beside it both mean {name!r}; keep one")
    return entries


def is_ordinary(entry: Entry, report: Report) -> bool:
    """Whether an entry is a real file or folder. Anything else is reported."""
    if entry.is_symlink():
        report.problem(entry.path, "this is a symbolic link, which is never followed; put a copy in its place")
    elif not (entry.is_file() or entry.is_dir()):
        report.problem(entry.path, "this is a pipe, socket or device, not a file; remove it")
    else:
        return True
    return False


def open_file(path: str) -> BufferedReader:
    """Opens a listed file, without following a link or waiting on a pipe that has taken its place since."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK))

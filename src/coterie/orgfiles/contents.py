"""Finds the files under an agent's config/, knowledge/ and workspace/, and holds them to the limits."""

from coterie import limits, paths
from coterie.errors import CoterieError
from coterie.orgfiles.layout import AGENTS, Entry, is_ordinary, listing
from coterie.orgfiles.problems import Report


def find_files(name: str, folder: str, areas: dict[str, Entry], report: Report) -> dict[str, str]:
    """The local file for each of the agent's paths. Only sizes are looked at, so a refusal is quick."""
    files: dict[str, str] = {}
    context_bytes = 0
    waiting = list(reversed(areas.items()))
    while waiting:
        path, entry = waiting.pop()
        if not (is_ordinary(entry, report) and _is_usable(path, entry, report)):
            continue
        if entry.is_dir():
            inside = listing(entry.path, (AGENTS, name, *path.split("/")), report) or {}
            waiting += [(f"{path}/{child}", each) for child, each in reversed(inside.items())]
        elif path in areas or f"{path}/" == paths.CONTEXT:
            report.problem(entry.path, f"this must be a folder; make one and move the file into it, as {path}/NAME.md")
        elif len(files) == limits.FILES_PER_AGENT:
            report.problem(folder, f"this agent has more than {limits.FILES_PER_AGENT:,} files; remove or join some")
            break
        else:
            files[path] = entry.path
            size = _checked_size(path, entry, report)
            context_bytes += size if path.startswith(paths.CONTEXT) else 0
    if context_bytes > limits.CONTEXT_BYTES:
        cause = f"{paths.CONTEXT} holds more than {limits.size(limits.CONTEXT_BYTES)} in all"
        report.problem(folder, f"{cause}; move some of it to knowledge/")
    return dict(sorted(files.items()))


def _is_usable(path: str, entry: Entry, report: Report) -> bool:
    try:
        if paths.clean(path) == path:
            return True
        cause = "the name has a backslash in it"
    except CoterieError as error:
        cause = error.message
    report.problem(entry.path, f"{cause}; rename it")
    return False


def _checked_size(path: str, entry: Entry, report: Report) -> int:
    """The size of a file that is within its limit, or else 0."""
    try:
        size = entry.stat().st_size
    except OSError as error:
        report.unreadable(entry.path, error)
        return 0
    if size > limits.FILE_BYTES:
        report.problem(entry.path, f"the file is larger than {limits.size(limits.FILE_BYTES)}; split or remove it")
    elif size > limits.CONTEXT_FILE_BYTES and path.startswith(paths.CONTEXT):
        cause = f"a context file may not be larger than {limits.size(limits.CONTEXT_FILE_BYTES)}"
        report.problem(entry.path, f"{cause}; move it to knowledge/")
    else:
        return size
    return 0

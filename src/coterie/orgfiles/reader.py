"""Reads a folder into the messages that `apply` sends. It checks shape; the server checks meaning."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from coterie import limits, names
from coterie.orgfiles.contents import find_files
from coterie.orgfiles.documents import read_agent, read_org
from coterie.orgfiles.layout import AGENT_FILE, AGENTS, AREAS, ORG_FILE, Entry, is_ordinary, listing, open_file
from coterie.orgfiles.problems import FolderError, Report, located
from coterie.orgfiles.settings import Source
from coterie.v1.organization_pb2 import AgentFolder, OrgSpec, Problem

_EXPECTED = f"{AGENTS}/NAME/{AGENT_FILE}"


@dataclass
class Origins:
    """Where each part of a folder was read from. The agent "" stands for org.yaml, as it does in a Problem."""

    root: str = "."
    settings: dict[str, Source] = field(default_factory=dict)
    files: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass
class Folder:
    org: OrgSpec | None = None
    agents: list[AgentFolder] = field(default_factory=list)
    # A local file for each digest.
    sources: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # False for one agent's folder, or agents/ alone: pruning would then remove what lies beside it.
    whole: bool = True
    origins: Origins = field(default_factory=Origins, repr=False, compare=False)

    def locate(self, problem: Problem) -> str:
        """A problem that the server found, as `FILE:LINE: message`."""
        agent = names.canonical(problem.agent)
        source = self.origins.settings.get(agent)
        if source is None:
            return located(self.origins.root, f"{agent}: {problem.message}" if agent else problem.message)
        if problem.path:
            expected = os.path.join(os.path.dirname(source.path), problem.path)
            return located(self.origins.files.get(agent, {}).get(problem.path, expected), problem.message)
        return located(source.path, problem.message, source.line(tuple(problem.field)))


def read_folder(root: Path) -> Folder:
    """Reads an organization's folder, its agents/ folder or one agent's folder. Raises FolderError."""
    if not os.path.isdir(root):
        cause = "this is not a folder" if os.path.exists(root) else "there is no such folder"
        raise FolderError([located(root, f"{cause}; give the folder that holds {_EXPECTED}")])
    reader = _Reader(str(root))
    reader.read()
    reader.report.check()
    reader.digest_files()
    reader.report.check()
    return reader.folder


def _holds_agent(entry: Entry) -> bool:
    return entry.is_dir(follow_symlinks=False) and AGENT_FILE in (listing(entry.path, (AGENTS, ""), Report()) or {})


class _Reader:
    def __init__(self, root: str) -> None:
        self._root = root
        self._origins = Origins(root)
        self.report = Report()
        self.folder = Folder(notes=self.report.notes, origins=self._origins)

    def read(self) -> None:
        entries = listing(self._root, (), self.report)
        if entries is None:
            return
        if AGENTS in entries or ORG_FILE in entries:
            self._organization(entries)
        elif any(name.lower() == AGENT_FILE.lower() for name in entries):
            self.folder.whole = False
            self._agent(names.canonical(os.path.basename(os.path.abspath(self._root))), self._root)
        elif any(map(_holds_agent, entries.values())):
            self.folder.whole = False
            self._agents(self._root)
        if not (self.folder.agents or self.report.problems or (self.folder.org and self.folder.org.ListFields())):
            inner = [each.path for each in entries.values() if os.path.isdir(os.path.join(each.path, AGENTS))]
            hint = f"did you mean {inner[0]!r}?" if inner else f"each agent is a folder with a file, {_EXPECTED}"
            self.report.problem(self._root, f"there is nothing to apply here; {hint}")

    def _organization(self, entries: dict[str, Entry]) -> None:
        for name, entry in entries.items():
            if name == ORG_FILE:
                if is_ordinary(entry, self.report):
                    source = self._origins.settings[""] = Source(entry.path)
                    self.folder.org = read_org(source, self.report)
            elif name == AGENTS:
                if is_ordinary(entry, self.report):
                    self._agents(entry.path)
            elif name.lower() == "skills":
                self.report.note(entry.path, "skipped: this version does not read skills yet")
            elif AGENTS not in entries and (name.lower() == AGENT_FILE.lower() or _holds_agent(entry)):
                self.report.problem(entry.path, f"this agent is in the wrong place; move it to {_EXPECTED}")
            else:
                self._stray(entry, (ORG_FILE, AGENTS))

    def _agents(self, folder: str) -> None:
        entries = listing(folder, (AGENTS,), self.report) or {}
        if len(entries) > limits.AGENTS_PER_APPLY:
            cause = f"there are more than {limits.AGENTS_PER_APPLY:,} agents here"
            self.report.problem(folder, f"{cause}; split them into several folders")
            return
        for name, entry in entries.items():
            if name.startswith(".") or entry.is_file(follow_symlinks=False):
                self.report.note(entry.path, f"skipped: an agent is a folder with a file, {_EXPECTED}")
            elif is_ordinary(entry, self.report):
                self._agent(name, entry.path)

    def _agent(self, name: str, folder: str) -> None:
        if fault := names.fault(name):
            self.report.problem(folder, f"{fault}; rename the folder")
        entries = listing(folder, (AGENTS, name), self.report)
        if entries is None:
            return
        definition = entries.pop(AGENT_FILE, None)
        if definition is None:
            close = [each for each in entries if each.lower().startswith("agent")]
            fix = f"rename {close[0]!r} to that" if close else "add one (it may be empty), or move the folder away"
            self.report.problem(folder, f"there is no {AGENT_FILE} here; {fix}")
        elif is_ordinary(definition, self.report):
            source = self._origins.settings[name] = Source(definition.path)
            self.folder.agents.append(AgentFolder(spec=read_agent(name, source, self.report)))
        areas = {area: entries.pop(area) for area in AREAS if area in entries}
        self._origins.files[name] = find_files(name, folder, areas, self.report)
        for other, entry in entries.items():
            if other.lower() == "users":
                self.report.note(entry.path, "skipped: people's own files are never applied")
            else:
                self._stray(entry, (AGENT_FILE, *(f"{area}/" for area in AREAS)))

    def _stray(self, entry: Entry, expected: tuple[str, ...]) -> None:
        hint = names.did_you_mean(entry.name, expected)
        self.report.note(entry.path, f"skipped: only {', '.join(expected)} are read here{hint}")

    def digest_files(self) -> None:
        for agent in self.folder.agents:
            for path, local in self._origins.files[agent.spec.name].items():
                try:
                    with open_file(local) as file:
                        digest = hashlib.file_digest(file, "sha256").hexdigest()
                        agent.files.add(path=path, size=file.tell(), digest=digest)
                except OSError as error:
                    self.report.unreadable(local, error)
                else:
                    self.folder.sources.setdefault(digest, Path(local))

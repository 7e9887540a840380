"""Writes an export. All of it is received and checked in a scratch folder before any of it is moved into place."""

import filecmp
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from coterie import limits, names, paths
from coterie.errors import Code, CoterieError
from coterie.orgfiles.layout import AGENT_FILE, AGENTS, AREAS, ORG_FILE, standard
from coterie.orgfiles.problems import located
from coterie.orgfiles.render import agent_file, org_file
from coterie.v1.organization_pb2 import AgentFolder, Content, ExportResponse


def write_folder(root: Path, parts: Iterable[ExportResponse], *, overwrite: bool = False) -> int:
    """Streams an export into `root` and returns the number of agents. It deletes nothing. Raises CoterieError."""
    made: list[Path] = []
    try:
        made = [folder for folder in (root, *root.parents) if not os.path.lexists(folder)]
        root.mkdir(parents=True, exist_ok=True)
        # Inside the root, so that moving a file into place is a rename.
        with tempfile.TemporaryDirectory(prefix=".coterie-export-", dir=root) as scratch:
            count = _Receiver(Path(scratch)).receive(parts)
            _move(list(_moves(Path(scratch), root, ())), overwrite)
        made = []
        return count
    except OSError as error:
        raise _refused(root, f"cannot write the export here: {error.strerror or error}") from error
    finally:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()


def _refused(path: Path, message: str) -> CoterieError:
    return CoterieError(Code.FAILED_PRECONDITION, located(path, message))


def _damaged(cause: str) -> CoterieError:
    return CoterieError(Code.DATA_LOSS, f"nothing was written, because the export is damaged: {cause}")


class _Receiver:
    """Builds the exported tree in an empty folder, trusting nothing that the server sends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By digest: the size that was announced, the files that wait for the content, and a file that has it.
        self._sizes: dict[str, int] = {}
        self._waiting: dict[str, list[Path]] = {}
        self._received: dict[str, Path] = {}

    def receive(self, parts: Iterable[ExportResponse]) -> int:
        count = 0
        for part in parts:
            match part.WhichOneof("part"):
                case "org":
                    if text := org_file(part.org):
                        self._create(ORG_FILE, text)
                case "agent":
                    self._agent(part.agent)
                    count += 1
                case "content":
                    self._content(part.content)
                case _:
                    raise _damaged("it has a part that this version does not know; upgrade Coterie")
        for files in self._waiting.values():
            raise _damaged(f"it ended before the content of {self._shown(files[0])}; try again")
        return count

    def _shown(self, file: Path) -> str:
        return repr(str(file.relative_to(self._folder)))

    def _create(self, path: str, text: str = "") -> Path:
        file = self._folder / path
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("xb") as out:
                out.write(text.encode())
        except (FileExistsError, NotADirectoryError):
            raise _damaged(f"{path!r} clashes with another path in it (this disk may ignore case)") from None
        return file

    def _agent(self, agent: AgentFolder) -> None:
        name = names.canonical(agent.spec.name)
        if fault := names.fault(name):
            raise _damaged(fault)
        self._create(f"{AGENTS}/{name}/{AGENT_FILE}", agent_file(agent.spec))
        for file in agent.files:
            area, _, inside = file.path.partition("/")
            if paths.clean(file.path) != file.path or area not in AREAS or not inside:
                raise _damaged(f"{names.quoted(file.path)} is not a path that an agent's file can have")
            if file.size > limits.FILE_BYTES or self._sizes.setdefault(file.digest, file.size) != file.size:
                raise _damaged(f"{names.quoted(file.path)} has a wrong size")
            target = self._create(f"{AGENTS}/{name}/{file.path}")
            if file.digest in self._received:
                shutil.copyfile(self._received[file.digest], target)
            else:
                self._waiting.setdefault(file.digest, []).append(target)

    def _content(self, piece: Content) -> None:
        if piece.digest not in self._waiting:
            raise _damaged("it has content that belongs to no file")
        first = self._waiting[piece.digest][0]
        with first.open("a+b") as file:
            missing = self._sizes[piece.digest] - file.tell() - len(piece.data)
            if missing < 0 or (piece.last and missing):
                raise _damaged(f"{self._shown(first)} has a wrong size; try again")
            file.write(piece.data)
            if not piece.last:
                return
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != piece.digest:
                raise _damaged(f"{self._shown(first)} does not match its digest; try again")
        self._received[piece.digest] = first
        for copy in self._waiting.pop(piece.digest)[1:]:
            shutil.copyfile(first, copy)


def _moves(new: Path, old: Path, parents: tuple[str, ...]) -> Iterator[tuple[Path, Path]]:
    """The renames that merge one folder into another. `agent.md` is the same file as AGENT.md, as it is when read."""
    present = set(os.listdir(old))
    spellings = {standard(parents, name): name for name in present}
    for name in sorted(os.listdir(new)):
        source, target = new / name, old / (name if name in present else spellings.get(name, name))
        if target.is_symlink():
            raise _refused(target, "this is a symbolic link, which is never followed; move it or use another folder")
        if not target.exists():
            yield source, target
        elif source.is_dir() and target.is_dir():
            yield from _moves(source, target, (*parents, name))
        elif not (source.is_file() and target.is_file()):
            kind = "folder" if source.is_dir() else "file"
            raise _refused(target, f"the export needs a {kind} here; move this away or use another folder")
        elif not filecmp.cmp(source, target, shallow=False):
            yield source, target


def _move(moves: list[tuple[Path, Path]], overwrite: bool) -> None:
    replaced = [(source, target) for source, target in moves if target.exists()]
    if replaced and not overwrite:
        others = f" and {len(replaced) - 1} more" if len(replaced) > 1 else ""
        message = f"the export would overwrite this file{others}; use --force to allow that, or use another folder"
        raise CoterieError(Code.ALREADY_EXISTS, located(replaced[0][1], message))
    for source, target in replaced:
        shutil.copymode(target, source)
    for source, target in moves:
        source.replace(target)

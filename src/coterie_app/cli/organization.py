"""`apply`, `diff` and `export`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from coterie import limits
from coterie.client import Client
from coterie.errors import invalid
from coterie.orgfiles import Folder, FolderError, read_folder, write_folder
from coterie.v1 import organization_pb2 as pb
from coterie_app.cli.output import confirmed, json_option, note, plain, show

_SIGNS = {pb.CHANGE_ACTION_CREATE: "+", pb.CHANGE_ACTION_UPDATE: "~", pb.CHANGE_ACTION_REMOVE: "-"}
_SHOWN = 20

_folder_argument = click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
_prune_option = click.option("--prune", is_flag=True, help="Retire agents, and remove files, that DIR does not have.")


def _requests(folder: Folder, options: pb.ApplyOptions, digests: Iterable[str]) -> Iterator[pb.ApplyRequest]:
    yield pb.ApplyRequest(options=options)
    if folder.org is not None:
        yield pb.ApplyRequest(org=folder.org)
    for agent in folder.agents:
        yield pb.ApplyRequest(agent=agent)
    for digest in digests:
        with folder.sources[digest].open("rb") as file:
            last = False
            while not last:
                data = file.read(limits.CHUNK_BYTES)
                last = len(data) < limits.CHUNK_BYTES
                yield pb.ApplyRequest(content=pb.Content(digest=digest, data=data, last=last))
    yield pb.ApplyRequest(end=pb.ApplyEnd())


def _note_some(lines: list[str], prefix: str) -> None:
    for line in lines[:_SHOWN]:
        note(prefix + line)
    if len(lines) > _SHOWN:
        note(f"{prefix}and {len(lines) - _SHOWN} more")


def _refuse(problems: list[str]) -> None:
    if problems:
        _note_some(problems, "")
        raise invalid("nothing was changed")


def _send(directory: Path, prune: bool, dry_run: bool, yes: bool, as_json: bool) -> None:
    try:
        folder = read_folder(directory)
    except FolderError as error:
        return _refuse(error.problems)
    if prune and not folder.whole:
        raise invalid("--prune needs the whole organization's folder, the one that holds agents/")
    service = Client().organization
    answer = service.apply(_requests(folder, pb.ApplyOptions(dry_run=True, prune=prune), ()))
    loss = answer.losing_memory and f"retiring deletes the memory of {', '.join(answer.losing_memory)} for good"
    if not (dry_run or answer.problems):
        options = pb.ApplyOptions(
            prune=prune, delete_memory=yes or bool(loss and confirmed(f"Go on? Note that {loss}."))
        )
        answer = service.apply(_requests(folder, options, answer.needed_digests))
    elif loss:
        answer.notes.append(loss)
    _refuse([folder.locate(problem) for problem in answer.problems])
    _note_some([*folder.notes, *answer.notes], "note: ")
    lines = []
    for change in answer.changes:
        lines.append(f"{_SIGNS[change.action]} {change.kind} {change.name}")
        lines += (f"    {line}" for line in change.detail.splitlines() if dry_run)
    return show(as_json, [plain(change) for change in answer.changes], "\n".join(lines) or "No changes.")


@click.command()
@_folder_argument
@_prune_option
@click.option("--yes", is_flag=True, help="Do not ask before deleting the memory of agents that --prune retires.")
@json_option
def apply(directory: Path, prune: bool, yes: bool, as_json: bool) -> None:
    """Make the organization match the files in DIR."""
    _send(directory, prune, False, yes, as_json)


@click.command()
@_folder_argument
@_prune_option
@json_option
def diff(directory: Path, prune: bool, as_json: bool) -> None:
    """Show what `apply` would change."""
    _send(directory, prune, True, False, as_json)


@click.command()
@_folder_argument
@click.option("--force", is_flag=True, help="Overwrite files in DIR that differ.")
@json_option
def export(directory: Path, force: bool, as_json: bool) -> None:
    """Write the agents that you manage to DIR."""
    count = write_folder(directory, Client().organization.export(pb.ExportRequest()), overwrite=force)
    text = f"Wrote {count} agent{'' if count == 1 else 's'} to {directory}."
    show(as_json, {"agents": count, "directory": str(directory)}, text)

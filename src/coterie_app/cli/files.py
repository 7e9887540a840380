"""`files`."""

import base64
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import click

from coterie import limits
from coterie.client import Client
from coterie.errors import invalid
from coterie.v1 import files_pb2 as pb
from coterie_app.cli.output import json_option, pages, plain, show, show_table


@click.group()
def files() -> None:
    """List, get and put an agent's files.

    A PATH that does not start with config/, knowledge/, workspace/ or users/ is in the agent's home workspace.
    """


@files.command()
@click.argument("agent")
@click.argument("path", default="")
@json_option
def ls(agent: str, path: str, as_json: bool) -> None:
    """List the files at or below PATH, or all of them."""
    found = pages(Client().files.list_files, pb.ListFilesRequest(agent=agent, path=path))
    show_table(as_json, (plain(file) for page in found for file in page.files), ("size", "path"), "No files.")


@files.command()
@click.argument("agent")
@click.argument("path")
@click.argument("local", type=click.Path(path_type=Path), required=False)
@json_option
def get(agent: str, path: str, local: Path | None, as_json: bool) -> None:
    """Print a file's bytes, or save them as LOCAL. The JSON has them in base64."""
    pieces = (response.data for response in Client().files.get_file(pb.GetFileRequest(agent=agent, path=path)))
    if local:
        # All of it first, so that a refusal or a broken download leaves the local file as it was.
        content = b"".join(pieces)
        (local / Path(path).name if local.is_dir() else local).write_bytes(content)
        show(as_json, {"path": path, "size": len(content)}, "")
    elif as_json:
        content = b"".join(pieces)
        show(True, {"path": path, "size": len(content), "base64": base64.b64encode(content).decode()}, "")
    else:
        sys.stdout.buffer.writelines(pieces)


@files.command()
@click.argument("agent")
@click.argument("path")
@click.argument("local", type=click.File("rb"), default="-")
@json_option
def put(agent: str, path: str, local: BinaryIO, as_json: bool) -> None:
    """Store LOCAL, or standard input, as PATH."""
    if path.endswith("/"):
        raise invalid(f"give the file's name too, as in {path}{Path(local.name).name.strip('<>')}")
    content = local.read(limits.FILE_BYTES + 1)
    if len(content) > limits.FILE_BYTES:
        raise invalid(f"{local.name} is larger than {limits.size(limits.FILE_BYTES)}, the most that a file may have")

    def requests() -> Iterator[pb.PutFileRequest]:
        yield pb.PutFileRequest(agent=agent, path=path, size=len(content))
        for start in range(0, len(content), limits.CHUNK_BYTES):
            yield pb.PutFileRequest(data=content[start : start + limits.CHUNK_BYTES])

    file = Client().files.put_file(requests()).file
    show(as_json, plain(file), f"Stored {file.path} ({limits.size(file.size)}).")


@files.command()
@click.argument("agent")
@click.argument("path")
@json_option
def rm(agent: str, path: str, as_json: bool) -> None:
    """Delete a file. `files undo` brings it back."""
    Client().files.delete_file(pb.DeleteFileRequest(agent=agent, path=path))
    show(as_json, {"path": path}, f"Deleted {path}.")


@files.command()
@click.argument("agent")
@click.argument("path")
@json_option
def history(agent: str, path: str, as_json: bool) -> None:
    """List a file's versions, the newest first."""
    found = pages(Client().files.list_file_versions, pb.ListFileVersionsRequest(agent=agent, path=path))
    rows = (plain(v) | {"size": v.file.size if v.file.digest else None} for page in found for v in page.versions)
    show_table(as_json, rows, ("version", "created_at", "author", "size"), "This file has never existed.")


@files.command()
@click.argument("agent")
@click.argument("path")
@click.option("--to", "version", type=click.IntRange(1, 2**31 - 2), help="Go back to this version.")
@json_option
def undo(agent: str, path: str, version: int | None, as_json: bool) -> None:
    """Undo the last change to a file, as a new version."""
    file = Client().files.restore_file(pb.RestoreFileRequest(agent=agent, path=path, version=version or 0)).file
    show(as_json, plain(file), f"Restored {file.path}." if file.digest else f"{file.path} is gone again.")

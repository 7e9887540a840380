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

"""From what comes with a message to what the model is shown: fenced text, and images."""

from collections.abc import Awaitable, Callable, Iterable

from coterie import limits
from coterie.access import Principal
from coterie.errors import invalid
from coterie.fences import fenced, plain_lines
from coterie.internal.v1.tasks_pb2 import Attached, Image
from coterie.names import quoted
from coterie.v1.agents_pb2 import Agent
from coterie.v1.runs_pb2 import Attachment
from coterie_runner.workspace import Files

# Gives the path from the agent's root, and the content.
Opener = Callable[[str], Awaitable[tuple[str, bytes]]]

_NAME_CHARS = 300
# The four kinds that both vendors take, by how their files begin.
_IMAGES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


def _image_kind(data: bytes) -> str | None:
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "webp"
    return next((kind for start, kind in _IMAGES.items() if data.startswith(start)), None)


def _text_block(attachment: Attachment, name: str, data: bytes) -> str:
    try:
        text = plain_lines(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise invalid(f"{quoted(name)} is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image")
    selection = {}
    if attachment.first_line or attachment.last_line:
        lines = text.removesuffix("\n").split("\n")
        first, last = attachment.first_line or 1, min(attachment.last_line or len(lines), len(lines))
        if not 1 <= first <= last:
            raise invalid(f"the selection is not within the {len(lines)} lines of {quoted(name)}")
        text, selection = "\n".join(lines[first - 1 : last]), {"lines": f"{first}-{last}"}
    if len(text.encode()) > limits.ATTACHED_TEXT_BYTES:
        raise invalid(
            f"{quoted(name)} has more than {limits.size(limits.ATTACHED_TEXT_BYTES)} of text; select some lines"
        )
    return "\n\n" + fenced("attachment", text, name=name, **selection)


def opener(files: Files, who: Principal, agent: Agent) -> Opener:
    async def open_file(path: str) -> tuple[str, bytes]:
        file = await files.find(who, agent, path)
        if file.size > limits.REQUEST_BYTES:
            raise invalid(f"{file.path} is larger than {limits.size(limits.REQUEST_BYTES)}, the most to attach")
        return file.path, await files.read(file, 0, file.size)

    return open_file


async def gather(attachments: Iterable[Attachment], open_file: Opener) -> Attached:
    attached, size = Attached(), 0
    for attachment in attachments:
        if len(attached.names) == limits.ATTACHMENTS:
            raise invalid(f"a message may have {limits.ATTACHMENTS} attachments")
        path, data = await open_file(attachment.path) if attachment.HasField("path") else ("", attachment.data)
        name = (attachment.name or path or "attachment")[:_NAME_CHARS]
        attached.names.append(name)
        attached.personal |= path.startswith("users/")
        if not (kind := _image_kind(data)):
            attached.text += _text_block(attachment, name, data)
        elif len(data) <= limits.IMAGE_BYTES:
            attached.images.append(Image(media_type=f"image/{kind}", data=data))
            size += len(data)
        else:
            raise invalid(f"the image {quoted(name)} is larger than {limits.size(limits.IMAGE_BYTES)}")
        if size + len(attached.text) > limits.REQUEST_BYTES:
            raise invalid(f"the attachments are larger than {limits.size(limits.REQUEST_BYTES)} together")
    return attached

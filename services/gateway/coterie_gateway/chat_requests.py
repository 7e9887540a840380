"""From an OpenAI chat request to the start of a run."""

import base64

import msgspec

from coterie.errors import invalid
from coterie.names import quoted
from coterie.v1.runs_pb2 import DETAIL_OUTCOME, DETAIL_TEXT, Attachment, StartRunRequest


class _ImageUrl(msgspec.Struct):
    url: str


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    image_url: _ImageUrl | None = None

    def image(self) -> Attachment:
        head, _, data = (self.image_url.url if self.image_url else "").partition(",")
        if self.type != "image_url" or not (head.startswith("data:") and head.endswith(";base64")):
            raise invalid(
                f"a message can hold only text, and images as base64 data: URLs, not this {quoted(self.type)}"
            )
        try:
            return Attachment(name="image", data=base64.b64decode(data))
        except ValueError:
            raise invalid("an image's data: URL is not valid base64") from None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None

    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part.text for part in self.content if part.type == "text")

    def images(self) -> list[Attachment]:
        return [part.image() for part in self.content if part.type != "text"] if isinstance(self.content, list) else []


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Format(msgspec.Struct):
    type: str = "text"


class ChatRequest(msgspec.Struct):
    """Sampling settings are the agent's business, so they are not read."""

    model: str
    messages: list[_Message]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    tools: list[msgspec.Raw] | None = None
    functions: list[msgspec.Raw] | None = None
    response_format: _Format | None = None


_decoder = msgspec.json.Decoder(ChatRequest)


def parse(body: bytes) -> ChatRequest:
    try:
        chat = _decoder.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"the body is not a chat request: {error}") from None
    if chat.tools or chat.functions:
        raise invalid("an agent uses its own tools, and cannot call the client's; leave `tools` out")
    if chat.n not in (None, 1):
        raise invalid("a run has one answer; leave `n` out")
    if chat.response_format and chat.response_format.type != "text":
        raise invalid("`response_format` cannot be enforced; leave it out, and ask for the format in the message")
    if not chat.messages or chat.messages[-1].role != "user":
        raise invalid("the last message must have the role `user`")
    return chat


def start_of(chat: ChatRequest, session: str, request_id: str) -> StartRunRequest:
    *earlier, last = chat.messages
    detail = DETAIL_TEXT if chat.stream else DETAIL_OUTCOME
    start = StartRunRequest(agent=chat.model, text=last.text(), session=session, request_id=request_id, detail=detail)
    start.attachments.extend(last.images())
    if session:
        # The session has its own history, whatever the client sends again.
        return start
    instructions = []
    for message in earlier:
        if message.role in ("system", "developer"):
            instructions.append(message.text())
        elif message.role in ("user", "assistant"):
            start.history.add(from_agent=message.role == "assistant", text=message.text(), attachments=message.images())
        else:
            raise invalid(f"a message cannot have the role {quoted(message.role)}")
    start.instructions = "\n\n".join(instructions).strip()
    return start

"""The requests that OpenAI and Anthropic refuse with a 400, worded as they word it."""

import hmac
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tests.support.model_frames import Json

Located = tuple[str, Json]

ID = re.compile(r"[a-zA-Z0-9_-]+")
TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
OPENAI_ID_LENGTH = 40
OPENAI_TOOLS = 128
CACHE_MARKERS = 4

# Each of Anthropic's objects: its required fields with their types, and its optional fields.
ANTHROPIC_FIELDS: dict[str, tuple[dict[str, Any], str]] = {
    "request": (
        {"model": str, "max_tokens": int, "messages": list},
        "cache_control container diagnostics inference_geo metadata output_config service_tier speed stop_sequences "
        "stream system thinking tool_choice tools",
    ),
    "message": ({"role": str, "content": (str, list)}, ""),
    "tool": (
        {"name": str, "input_schema": dict},
        "allowed_callers cache_control defer_loading description eager_input_streaming input_examples strict type",
    ),
    "text": ({"type": str, "text": str}, "cache_control citations"),
    "image": ({"type": str, "source": dict}, "cache_control transformations"),
    "document": ({"type": str, "source": dict}, "cache_control citations context title"),
    "thinking": ({"type": str, "thinking": str, "signature": str}, ""),
    "redacted_thinking": ({"type": str, "data": str}, ""),
    "tool_use": ({"type": str, "id": str, "name": str, "input": dict}, "cache_control caller toolset_name"),
    "tool_result": ({"type": str, "tool_use_id": str}, "cache_control content is_error status toolset_name"),
}
ANTHROPIC_BLOCKS = {
    "system": ("text",),
    "user": ("text", "image", "document", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "tool_result": ("text", "image", "document"),
}
TYPE_NAMES = {str: "string", int: "integer", list: "list", dict: "dictionary", (str, list): "list"}


class Rejected(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def as_blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def check_openai(body: Json) -> None:
    if not body.get("model"):
        raise Rejected("you must provide a model parameter")
    if body.get("stream_options") is not None and not body.get("stream"):
        raise Rejected("The 'stream_options' parameter is only allowed when 'stream' is enabled.", "stream_options")
    if body.get("tools") is not None:
        _openai_tools(body["tools"])
    else:
        for name in ("tool_choice", "parallel_tool_calls"):
            if body.get(name) is not None:
                raise Rejected(
                    f"Invalid value for '{name}': '{name}' is only allowed when 'tools' are specified.", name
                )
    for path, message in _objects(body.get("messages"), "messages"):
        _openai_message(message, path)
    _openai_pairs(body["messages"])


def _typed(value: Any, kind: type, path: str) -> Any:
    if value is None:
        raise Rejected(f"Missing required parameter: '{path}'.", path, "missing_required_parameter")
    if not isinstance(value, kind):
        raise Rejected(f"Invalid type for '{path}': expected a {TYPE_NAMES[kind]}.", path, "invalid_type")
    return value


def _objects(value: Any, path: str) -> list[Located]:
    if not _typed(value, list, path):
        problem = "empty array. Expected an array with minimum length 1, but got an empty array instead."
        raise Rejected(f"Invalid '{path}': {problem}", path, "empty_array")
    return [(f"{path}[{i}]", _typed(item, dict, f"{path}[{i}]")) for i, item in enumerate(value)]


def _at_most(value: str | list[Any], limit: int, path: str) -> None:
    if len(value) > limit:
        kind = "string" if isinstance(value, str) else "array"
        problem = f"{kind} too long. Expected maximum length {limit}, but got length {len(value)} instead."
        raise Rejected(f"Invalid '{path}': {problem}", path, f"{kind}_above_max_length")


def _openai_function(holder: Json, path: str) -> Json:
    if _typed(holder.get("type"), str, f"{path}.type") != "function":
        raise Rejected(f"Invalid value: '{holder['type']}'. Value must be 'function'.", f"{path}.type", "invalid_value")
    function: Json = _typed(holder.get("function"), dict, f"{path}.function")
    path += ".function.name"
    if not ID.fullmatch(_typed(function.get("name"), str, path)):
        problem = f"string does not match pattern. Expected a string that matches the pattern '^{ID.pattern}$'."
        raise Rejected(f"Invalid '{path}': {problem}", path, "invalid_value")
    _at_most(function["name"], 64, path)
    return function


def _openai_tools(tools: Any) -> None:
    for path, tool in _objects(tools, "tools"):
        function = _openai_function(tool, path)
        schema = _typed(function.get("parameters", {}), dict, f"{path}.function.parameters")
        if schema and schema.get("type") != "object":
            problem = "schema must be a JSON Schema of 'type: \"object\"'."
            message = f"Invalid schema for function '{function['name']}': {problem}"
            raise Rejected(message, f"{path}.function.parameters", "invalid_function_parameters")
    _at_most(tools, OPENAI_TOOLS, "tools")


def _openai_message(message: Json, path: str) -> None:
    role = _typed(message.get("role"), str, f"{path}.role")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise Rejected(f"Invalid value: '{role}'.", f"{path}.role", "invalid_value")
    if message.get("tool_calls") is not None:
        for at, call in _objects(message["tool_calls"], f"{path}.tool_calls"):
            _at_most(_typed(call.get("id"), str, f"{at}.id"), OPENAI_ID_LENGTH, f"{at}.id")
            _typed(_openai_function(call, at).get("arguments"), str, f"{at}.function.arguments")
    content = message.get("content")
    if content is None:
        if not message.get("tool_calls"):
            raise Rejected("Invalid value for 'content': expected a string, got null.", f"{path}.content")
    elif not isinstance(content, str):
        for at, part in _objects(content, f"{path}.content"):
            if _typed(part.get("type"), str, f"{at}.type") == "text":
                _typed(part.get("text"), str, f"{at}.text")
    if role == "tool":
        _typed(message.get("tool_call_id"), str, f"{path}.tool_call_id")


def _openai_pairs(messages: list[Json]) -> None:
    asked: list[str] = []
    answered: set[str] = set()
    for i, message in enumerate([*messages, {"role": "user"}]):
        path = f"messages.[{i}].role"
        if message["role"] == "tool":
            call_id = message["tool_call_id"]
            if call_id not in asked:
                problem = "messages with role 'tool' must be a response to a preceeding message with 'tool_calls'."
                raise Rejected(f"Invalid parameter: {problem}", path)
            if call_id in answered:
                raise Rejected(f"Invalid parameter: Duplicate value for 'tool_call_id' of '{call_id}'.", path)
            answered.add(call_id)
            continue
        if missing := [call_id for call_id in asked if call_id not in answered]:
            raise Rejected(
                "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
                f"'tool_call_id'. The following tool_call_ids did not have response messages: {', '.join(missing)}",
                path,
            )
        asked, answered = [call["id"] for call in message.get("tool_calls") or ()], set()
        if len(set(asked)) < len(asked):
            raise Rejected(f"Invalid parameter: Duplicate value for 'id' in messages[{i}].tool_calls.", path)


def check_anthropic(body: Json, secret: bytes, bind_thinking: bool) -> None:
    _fields(body, "request", "")
    if body["max_tokens"] < 0:
        raise Rejected("max_tokens: Input should be greater than or equal to 0")
    if not body["messages"]:
        raise Rejected("messages: at least one message is required")
    _anthropic_tools(body)
    system = list(_blocks(body.get("system") or [], "system", "system"))
    blocks: list[tuple[str, str, Json]] = []
    for i, message in enumerate(body["messages"]):
        _fields(message, "message", f"messages.{i}.")
        role = message["role"]
        if role not in ("user", "assistant"):
            raise Rejected(f"messages.{i}.role: Input should be 'user' or 'assistant'")
        if message["content"]:
            blocks += [(role, *found) for found in _blocks(message["content"], role, f"messages.{i}.content")]
        elif role == "user" or i + 1 < len(body["messages"]):
            problem = "all messages must have non-empty content except for the optional final assistant message"
            raise Rejected(f"messages.{i}: {problem}")
    content = [(path, block) for _, path, block in blocks]
    nested = [inner for path, block in content for inner in _result_blocks(block, path)]
    for path, block in system + content + nested:
        _anthropic_block(block, path)
    _signatures(body, secret, bind_thinking)
    # Neighbouring messages of one role count as one turn.
    _anthropic_pairs([[(path, block) for _, path, block in turn] for _, turn in groupby(blocks, lambda b: b[0])])
    if blocks and blocks[-1][0] == "assistant" and blocks[-1][2].get("text", "")[-1:].isspace():
        raise Rejected("messages: final assistant content cannot end with trailing whitespace")
    markable = [body, *body.get("tools", ()), *(block for _, block in system + content + nested)]
    if (found := sum(1 for item in markable if item.get("cache_control"))) > CACHE_MARKERS:
        raise Rejected(f"A maximum of {CACHE_MARKERS} blocks with cache_control may be provided. Found {found}.")


def _fields(value: Any, shape: str, prefix: str) -> None:
    if not isinstance(value, dict):
        raise Rejected(f"{prefix.rstrip('.')}: Input should be a valid dictionary")
    required, optional = ANTHROPIC_FIELDS[shape]
    for name, kind in required.items():
        if name not in value:
            raise Rejected(f"{prefix}{name}: Field required")
        if not isinstance(value[name], kind):
            raise Rejected(f"{prefix}{name}: Input should be a valid {TYPE_NAMES[kind]}")
    if extra := value.keys() - required.keys() - set(optional.split()):
        raise Rejected(f"{prefix}{min(extra)}: Extra inputs are not permitted")


def _matches(value: str, pattern: re.Pattern[str], path: str) -> None:
    if not pattern.fullmatch(value):
        raise Rejected(f"{path}: String should match pattern '^{pattern.pattern}$'")


def _anthropic_tools(body: Json) -> None:
    tools = body.get("tools", [])
    if not isinstance(tools, list):
        raise Rejected("tools: Input should be a valid list")
    if "tools" in body and not tools:
        # Anthropic itself may let this pass; servers that speak its protocol do not all.
        raise Rejected("tools: List should have at least 1 item")
    if "tool_choice" in body and not tools:
        raise Rejected("tool_choice may only be specified while providing tools")
    for i, tool in enumerate(tools):
        _fields(tool, "tool", f"tools.{i}.custom.")
        _matches(tool["name"], TOOL_NAME, f"tools.{i}.custom.name")
        if tool["input_schema"].get("type") != "object":
            raise Rejected(f"tools.{i}.custom.input_schema.type: Input should be 'object'")
    if len({tool["name"] for tool in tools}) < len(tools):
        raise Rejected("tools: Tool names must be unique.")


def _blocks(content: Any, place: str, path: str) -> Iterator[Located]:
    if not isinstance(content, str | list):
        raise Rejected(f"{path}: Input should be a valid list")
    for i, block in enumerate(as_blocks(content)):
        kind = block.get("type") if isinstance(block, dict) else None
        if kind not in ANTHROPIC_BLOCKS[place]:
            raise Rejected(f"{path}.{i}: `{kind}` blocks are not allowed in `{place}` content")
        _fields(block, kind, f"{path}.{i}.{kind}.")
        yield f"{path}.{i}", block


def _result_blocks(block: Json, path: str) -> Iterator[Located]:
    # A result given as a plain string may be empty or blank; one given as text blocks may not.
    if not isinstance(content := block.get("content", ""), str):
        yield from _blocks(content, "tool_result", f"{path}.tool_result.content")


def _anthropic_block(block: Json, path: str) -> None:
    match block["type"]:
        case "text" if not block["text"]:
            raise Rejected(f"{path}: text content blocks must be non-empty")
        case "text" if block["text"].isspace():
            raise Rejected(f"{path}: text content blocks must contain non-whitespace text")
        case "tool_use":
            _matches(block["id"], ID, f"{path}.tool_use.id")
            if not 1 <= len(block["name"]) <= 200:
                raise Rejected(f"{path}.tool_use.name: String should have 1 to 200 characters")
        case "tool_result":
            _matches(block["tool_use_id"], ID, f"{path}.tool_result.tool_use_id")
            if block.get("is_error") and not block.get("content"):
                raise Rejected(f"{path}.tool_result: content cannot be empty if `is_error` is true")


def sign(secret: bytes, thinking: str, body: Json) -> str:
    """A signature in two parts: for the thinking, and for all that came before it but cache markers and thinking."""
    holders = [("system", body.get("system")), ("tools", body.get("tools"))]
    holders += [(message["role"], message["content"]) for message in body["messages"]]
    before = [
        (place, {name: value for name, value in item.items() if name != "cache_control"})
        for place, content in holders
        for item in as_blocks(content)
        if item.get("type") not in ("thinking", "redacted_thinking")
    ]
    parts = (thinking, json.dumps(before, sort_keys=True))
    return ".".join(hmac.new(secret, part.encode(), "sha256").hexdigest() for part in parts)


def _signatures(body: Json, secret: bytes, bind_thinking: bool) -> None:
    on_mismatch = body.get("thinking", {}).get("block_binding", {}).get("prefix_mismatch_behavior")
    for i, message in enumerate(body["messages"]):
        for j, block in enumerate(as_blocks(message["content"])):
            if block["type"] != "thinking":
                continue
            right = sign(secret, block["thinking"], {**body, "messages": body["messages"][:i]})
            invalid = f"messages.{i}.content.{j}: Invalid `signature` in `thinking` block"
            if block["signature"].partition(".")[0] != right.partition(".")[0]:
                raise Rejected(invalid)
            if bind_thinking and on_mismatch != "drop_block" and block["signature"] != right:
                raise Rejected(f"{invalid}. The block is bound to a different conversation.")


def _anthropic_pairs(turns: list[list[Located]]) -> None:
    used: set[str] = set()
    waiting: dict[str, str] = {}
    for turn in [*turns, []]:
        answered: set[str] = set()
        for position, (path, block) in enumerate(turn):
            if block["type"] != "tool_result":
                continue
            call_id = block["tool_use_id"]
            if call_id in answered:
                raise Rejected(f"{path}: each tool_use must have a single result. Found multiple with id: {call_id}")
            if call_id not in waiting:
                raise Rejected(
                    f"{path}: unexpected `tool_use_id` found in `tool_result` blocks: {call_id}. "
                    "Each `tool_result` block must have a corresponding `tool_use` block in the previous message."
                )
            # A result that comes after any other kind of block is not seen as one.
            if position == len(answered):
                answered.add(call_id)
        if missing := [call_id for call_id in waiting if call_id not in answered]:
            raise Rejected(
                f"{waiting[missing[0]].partition('.content')[0]}: `tool_use` ids were found without `tool_result` "
                f"blocks immediately after: {', '.join(missing)}. "
                "Each `tool_use` block must have a corresponding `tool_result` block in the next message."
            )
        waiting = {}
        for path, block in turn:
            if block["type"] == "tool_use":
                if block["id"] in used:
                    raise Rejected(f"{path}: `tool_use` ids must be unique")
                used.add(block["id"])
                waiting[block["id"]] = path
        if turn and turn[-1][1]["type"] == "thinking":
            raise Rejected(f"{turn[-1][0]}: The final block in an assistant message cannot be `thinking`.")

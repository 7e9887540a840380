"""The text of AGENT.md and org.yaml."""

import re
from typing import Any

import yaml
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from coterie import specs
from coterie.errors import invalid
from coterie.names import words
from coterie.orgfiles.nodes import OPENING_QUOTES
from coterie.orgfiles.settings import map_value
from coterie.v1.agents_pb2 import AgentSpec
from coterie.v1.organization_pb2 import OrgSpec

_NO_WRAPPING = 2**30
# Strings that the reader would tidy if they were written bare.
_NEEDS_QUOTES = re.compile(f"[{OPENING_QUOTES}]")


def agent_file(spec: AgentSpec) -> str:
    """The text of AGENT.md, without the settings that are at their defaults. The folder gives the name."""
    spec = specs.normalized(spec)
    persona = spec.persona
    spec.name = spec.persona = ""
    settings = _settings(spec, specs.DEFAULTS)
    if tuple(spec.tools) == specs.DEFAULT_TOOLS:
        del settings["tools"]
    else:
        settings.setdefault("tools", [])
    return f"---\n{_yaml(settings)}---\n" + (f"{persona}\n" if persona else "")


def org_file(org: OrgSpec) -> str:
    return _yaml(_settings(org, OrgSpec()))


def _settings(message: Message, defaults: Message) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for described, value in message.ListFields():
        default = getattr(defaults, described.name)
        if value_field := map_value(described):
            settings[described.name] = {key: _plain(value_field, value[key]) for key in sorted(value)}
        elif described.is_repeated:
            settings[described.name] = [_plain(described, item) for item in value]
        elif value != default:
            settings[described.name] = _settings(value, default) if described.message_type else _plain(described, value)
    return settings


def _plain(described: FieldDescriptor, value: Any) -> Any:
    if described.message_type:
        return _settings(value, type(value)())
    if enum := described.enum_type:
        if value not in words(enum):
            raise invalid(f"this version has no word for the {enum.name} {value}; upgrade Coterie to match the server")
        return words(enum)[value]
    return value


class _Dumper(yaml.CSafeDumper):
    def text(self, text: str) -> yaml.Node:
        style = "|" if "\n" in text else None
        if not text.replace("\n", "").isprintable() or _NEEDS_QUOTES.match(text):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def items(self, items: list[Any]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=len(items) <= 6)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)


def _yaml(settings: dict[str, Any]) -> str:
    if not settings:
        return ""
    text = yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_NO_WRAPPING)
    # The reader takes a bare no-break space for a space. Here they stand only in double quotes, so they can be escaped.
    return text.replace("\xa0", "\\_")

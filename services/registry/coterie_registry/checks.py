"""What makes an agent's settings and files valid. Pure: it returns problems and changes nothing."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from coterie import limits, names, paths
from coterie.access import is_admin
from coterie.specs import TOOL_GROUPS
from coterie.tool_rights import TOOL_RIGHTS
from coterie.v1.agents_pb2 import ROLE_EDITOR, AgentSpec, Mode, Role, Visibility
from coterie.v1.files_pb2 import File
from coterie.v1.organization_pb2 import DepartmentSpec, Problem
from coterie.v1.people_pb2 import User

Fault = tuple[tuple[str, ...], str]

_WORKING_GROUPS = {group for group, _ in TOOL_RIGHTS.values()}
_STORED_ONLY = ("skills", "always_on_skills", "automations")
_RANGES = {
    "max_steps": limits.MAX_STEPS,
    "max_seconds": limits.MAX_SECONDS,
    "max_depth": limits.MAX_DEPTH,
    "max_children": limits.MAX_CHILDREN,
}


@dataclass(frozen=True)
class Surroundings:
    """What an agent's settings may name, as it will be once the change is made."""

    author: User
    agents: Collection[str]
    users: Collection[str]
    departments: Mapping[str, DepartmentSpec]
    providers: Collection[str]


def spec_problems(spec: AgentSpec, stored: AgentSpec, around: Surroundings) -> list[Problem]:
    """`stored` is what the agent has now. What that already names stays valid, so that an export applies back."""
    faults = list(_size_faults(spec)) or [*_value_faults(spec), *_reference_faults(spec, stored, around)]
    return [Problem(agent=spec.name[:200], field=field, message=message) for field, message in faults]


def _size_faults(spec: AgentSpec) -> Iterator[Fault]:
    if fault := names.fault(spec.name):
        yield ("name",), fault
    if len(spec.description) > limits.DESCRIPTION_CHARS:
        yield ("description",), f"the description is longer than {limits.DESCRIPTION_CHARS} characters"
    if len(spec.persona.encode()) > limits.PERSONA_BYTES:
        most = limits.size(limits.PERSONA_BYTES)
        yield ("persona",), f"the persona is larger than {most}; move the rest to config/context/ or knowledge/"
    elif spec.ByteSize() > limits.SPEC_BYTES:
        yield (), f"the settings and persona are larger than {limits.size(limits.SPEC_BYTES)}"
    for field, value in spec.ListFields():
        if field.is_repeated and len(value) > limits.LIST_ITEMS:
            yield (field.name,), f"{field.name} has more than {limits.LIST_ITEMS} items"


def _value_faults(spec: AgentSpec) -> Iterator[Fault]:
    for group in spec.tools:
        if group not in TOOL_GROUPS:
            hint = names.did_you_mean(group, TOOL_GROUPS) or f"; the groups are {', '.join(TOOL_GROUPS)}"
            yield ("tools", group), f"there is no tool group {names.quoted(group)}{hint}"
    for key, most in _RANGES.items():
        if not 1 <= getattr(spec, key) <= most:
            yield (key,), f"{key} must be from 1 to {most}"
    choices = [(("mode",), Mode.DESCRIPTOR, spec.mode), (("visibility",), Visibility.DESCRIPTOR, spec.visibility)]
    roles = [(("default_role",), spec.default_role), *((("members", n), role) for n, role in spec.members.items())]
    for field, enum, value in (*choices, *((field, Role.DESCRIPTOR, role) for field, role in roles)):
        if value not in (known := names.words(enum)):
            yield field, f"{field[0]} must be one of {', '.join(known.values())}"
    for key in ("skills", "always_on_skills", "automations"):
        yield from (((key, name), fault) for name in getattr(spec, key) if (fault := names.fault(name)))
    for name, automation in spec.automations.items():
        if sum(map(bool, (automation.cron, automation.every, automation.webhook))) != 1 or not automation.prompt:
            yield ("automations", name), "an automation needs a prompt and one of cron, every and webhook"


def _unknown(
    key: str, given: Collection[str], had: Container[str], known: Collection[str], what: str
) -> Iterator[Fault]:
    missing = [name for name in given if name not in known and name not in had]
    for index, name in enumerate(missing[:20]):
        hint = names.did_you_mean(name, known) if index < 3 else ""
        yield (key, name), f"{key} names {names.quoted(name)}, but there is no such {what}{hint}"


def _reference_faults(spec: AgentSpec, stored: AgentSpec, around: Surroundings) -> Iterator[Fault]:
    for key in ("delegates_to", "meets_with"):
        yield from _unknown(key, getattr(spec, key), set(getattr(stored, key)), around.agents, "agent")
    person = "person in org.yaml or `coterie users list`"
    yield from _unknown("members", spec.members, stored.members, around.users, person)
    for key, model in (("model", spec.model), *(("fallback_models", model) for model in spec.fallback_models)):
        provider, _, name = model.partition("/")
        known = model == stored.model or model in stored.fallback_models or model in around.providers
        if (model or key != "model") and not known and (names.fault(provider) or not name):
            example = f"{next(iter(around.providers), 'PROVIDER')}/{provider or 'MODEL'}"
            yield (key, model), f"write a model as PROVIDER/MODEL, as in {names.quoted(example)}"
    if (spec.department, spec.level) != (stored.department, stored.level):
        yield from _place_faults(spec, around)


def _place_faults(spec: AgentSpec, around: Surroundings) -> Iterator[Fault]:
    department = around.departments.get(spec.department)
    if not spec.department:
        if spec.level:
            yield ("level",), "a level needs a department"
    elif department is None:
        yield from _unknown("department", [spec.department], (), around.departments, "department in org.yaml")
    elif not (is_admin(around.author) or around.author.name in department.managers):
        yield ("department",), f"only a manager of {spec.department} may place an agent in it"
    elif spec.level not in department.levels:
        field = "level" if spec.level else "department"
        yield (field,), f"the level must be one of those of {spec.department}: {', '.join(department.levels)}"


def spec_notes(spec: AgentSpec, providers: Container[str]) -> Iterator[str]:
    """What is valid but will not do what its author expects."""
    for provider in dict.fromkeys(model.partition("/")[0] for model in (spec.model, *spec.fallback_models) if model):
        if provider not in providers:
            yield f"{spec.name} names the provider {provider}, which is not there yet; see `coterie provider add`"
    if spec.delegates_to and "delegation" not in spec.tools:
        yield f"{spec.name} has delegates_to, but cannot delegate without `delegation` in its tools"
    elif spec.delegates_to and spec.default_role < ROLE_EDITOR and not spec.members:
        yield f"{spec.name} delegates only for its editors and managers; `default_role: editor` makes everyone one"
    if spec.meets_with and "meetings" not in spec.tools:
        yield f"{spec.name} has meets_with, but cannot convene a meeting without `meetings` in its tools"
    idle = [key for key in _STORED_ONLY if getattr(spec, key)]
    idle += [f"the tool group {group}" for group in spec.tools if group not in _WORKING_GROUPS]
    if idle:
        yield f"{spec.name}: stored, but without effect in this version: {', '.join(idle)}"


def file_faults(files: Mapping[str, File]) -> Iterator[tuple[str, str]]:
    """(path, message) for the whole set of an agent's files, whose paths are clean."""
    if len(files) > limits.FILES_PER_AGENT:
        yield "", f"an agent may have {limits.FILES_PER_AGENT} files"
        return
    context = 0
    for path, file in files.items():
        in_context = path.startswith("config/")
        most = limits.CONTEXT_FILE_BYTES if in_context else limits.FILE_BYTES
        context += file.size if path.startswith(paths.CONTEXT) else 0
        if fault := paths.place_fault(path):
            yield path, fault
        elif not 0 <= file.size <= most:
            hint = "; move it to knowledge/" if in_context else ""
            yield path, f"{path} is larger than {limits.size(most)}{hint}"
        yield from ((path, paths.clash(path, parent)) for parent in paths.parents(path) if parent in files)
    if context > limits.CONTEXT_BYTES:
        yield (
            paths.CONTEXT,
            f"{paths.CONTEXT} holds more than {limits.size(limits.CONTEXT_BYTES)}; move some to knowledge/",
        )


def losing_memory(agents: Sequence[str]) -> str:
    return f"retiring deletes the memory of {', '.join(agents[:20])} for good; give --yes to go on"

"""The defaults of an agent's settings."""

from coterie import limits
from coterie.fences import plain_lines
from coterie.names import canonical
from coterie.v1.agents_pb2 import MODE_PERSONAL_SHARED, ROLE_VIEWER, VISIBILITY_ORGANIZATION, AgentSpec, Permissions

TOOL_GROUPS = (
    *("files", "delegation", "meetings", "memory", "search", "notes", "projects", "tasks", "calendar", "rooms"),
    *("people", "skills", "scheduling", "images", "web", "github", "agents"),
)
# For an AGENT.md without a `tools` key. They offer nothing until `read_workspace` or `delegates_to` is set.
DEFAULT_TOOLS = ("files", "delegation")

DEFAULTS = AgentSpec(
    permissions=Permissions(
        use_tools=True, read_workspace=False, use_network=False, stage_changes=False, require_approval=True
    ),
    mode=MODE_PERSONAL_SHARED,
    visibility=VISIBILITY_ORGANIZATION,
    default_role=ROLE_VIEWER,
    max_steps=limits.DEFAULT_STEPS,
    max_seconds=limits.DEFAULT_SECONDS,
    max_depth=limits.DEFAULT_DEPTH,
    max_children=limits.DEFAULT_CHILDREN,
)


def _model(reference: str) -> str:
    provider, slash, model = reference.partition("/")
    return canonical(provider) + slash + model.strip()


def normalized(given: AgentSpec) -> AgentSpec:
    """The form that is stored: defaults filled in, names canonical, no repeats, and a persona with plain line ends."""
    spec = AgentSpec()
    spec.CopyFrom(DEFAULTS)
    spec.MergeFrom(given)
    spec.name, spec.department, spec.level = canonical(spec.name), canonical(spec.department), canonical(spec.level)
    spec.description = spec.description.strip()
    spec.persona = plain_lines(spec.persona).strip()
    spec.model = _model(spec.model)
    spec.fallback_models[:] = dict.fromkeys(map(_model, spec.fallback_models))
    for names in (spec.tools, spec.skills, spec.always_on_skills, spec.delegates_to, spec.meets_with):
        names[:] = dict.fromkeys(map(canonical, names))
    spec.members.clear()
    spec.members.update({canonical(name): role for name, role in given.members.items()})
    spec.automations.clear()
    for name, automation in given.automations.items():
        spec.automations[canonical(name)].CopyFrom(automation)
    return spec

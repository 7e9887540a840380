"""`agents`."""

import sys
from typing import Any, BinaryIO

import click

from coterie import ids, limits
from coterie.client import Client
from coterie.specs import DEFAULT_TOOLS
from coterie.v1 import agents_pb2 as pb
from coterie.v1.runs_pb2 import GetPromptRequest
from coterie_app.cli.output import confirmed, json_option, pages, plain, printable, read_text, show, show_table

_PUBLIC = ("name", "description", "mode", "department", "level")


def _described(agent: pb.Agent) -> dict[str, Any]:
    """Only a whole spec has its permissions."""
    about = plain(agent)
    spec = plain(agent.spec)
    if not agent.spec.HasField("permissions"):
        return {key: spec[key] for key in _PUBLIC} | {key: about[key] for key in ("role", "retired")}
    return spec | {
        key: about[key] for key in ("role", "retired", "revision", "updated_by", "updated_at", "disabled_automations")
    }


@click.group()
def agents() -> None:
    """List, show and create agents."""


@agents.command("list")
@click.option("--retired", is_flag=True, help="List the retired ones instead.")
@json_option
def list_(retired: bool, as_json: bool) -> None:
    """List the agents that you may use."""
    found = pages(Client().agents.list_agents, pb.ListAgentsRequest(retired=retired))
    rows = (_described(agent) for page in found for agent in page.agents)
    none = "No agent is retired." if retired else "There are no agents; see `coterie agents create` or `coterie apply`."
    show_table(as_json, rows, ("name", "role", "description"), none)


@agents.command("show")
@click.argument("name")
@json_option
def show_(name: str, as_json: bool) -> None:
    """Show an agent: all of it to a manager, and its public profile to others."""
    about = _described(Client().agents.get_agent(pb.GetAgentRequest(name=name)).agent)
    if as_json:
        return show(True, about, "")
    import yaml

    persona = about.pop("persona", "")
    settings = yaml.safe_dump({k: v for k, v in about.items() if v}, sort_keys=False, allow_unicode=True)
    return show(False, None, f"{settings}\n{persona}".strip())


@agents.command()
@click.argument("name")
@click.option("--description", default="")
@click.option("--model", default="", metavar="PROVIDER/MODEL", help="[default: the organization's]")
@click.option("--persona", default="", help="Its instructions.")
@click.option("--persona-file", type=click.File("rb"), help="A file with its instructions.")
@json_option
def create(name: str, description: str, model: str, persona: str, persona_file: BinaryIO | None, as_json: bool) -> None:
    """Create an agent. It needs only a name."""
    if persona_file:
        if persona:
            raise click.UsageError("give --persona or --persona-file, not both")
        persona = read_text(persona_file.read(limits.AGENT_FILE_BYTES), persona_file.name)
    spec = pb.AgentSpec(name=name, description=description, model=model, persona=persona, tools=DEFAULT_TOOLS)
    agent = Client().agents.create_agent(pb.CreateAgentRequest(spec=spec, request_id=ids.fresh())).agent
    show(as_json, _described(agent), f"Created {agent.spec.name}. Try: coterie chat {agent.spec.name}")


@agents.command()
@click.argument("name")
@click.argument("new_name", required=False)
@json_option
def duplicate(name: str, new_name: str | None, as_json: bool) -> None:
    """Copy an agent's settings, config and knowledge to NEW_NAME (default: NAME-copy)."""
    request = pb.DuplicateAgentRequest(name=name, new_name=new_name or f"{name.strip()}-copy", request_id=ids.fresh())
    agent = Client().agents.duplicate_agent(request).agent
    show(as_json, _described(agent), f"Created {agent.spec.name}.")


@agents.command()
@click.argument("name")
@json_option
def prompt(name: str, as_json: bool) -> None:
    """Print the system prompt, byte for byte."""
    text = Client().runner.get_prompt(GetPromptRequest(agent=name)).prompt
    if as_json:
        show(True, {"prompt": text}, "")
    elif sys.stdout.isatty():
        print(printable(text))
    else:
        sys.stdout.buffer.write(text.encode())


@agents.command()
@click.argument("name")
@json_option
def history(name: str, as_json: bool) -> None:
    """List an agent's revisions. The JSON has each one whole."""
    found = pages(Client().agents.list_agent_revisions, pb.ListAgentRevisionsRequest(name=name))
    rows = (_described(agent) for page in found for agent in page.revisions)
    show_table(as_json, rows, ("revision", "updated_at", "updated_by", "retired"), "")


@agents.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask before deleting its memory.")
@json_option
def retire(name: str, yes: bool, as_json: bool) -> None:
    """Hide an agent, stop its runs and delete its own memory. Its name, files and history stay."""
    yes = yes or confirmed(f"Retiring {name} deletes its own memory for good. Its files and chats stay. Go on?")
    agent = Client().agents.retire_agent(pb.RetireAgentRequest(name=name, delete_memory=yes)).agent
    show(as_json, _described(agent), f"Retired {agent.spec.name}. Its own memory is deleted.")


@agents.command()
@click.argument("name")
@json_option
def restore(name: str, as_json: bool) -> None:
    """Bring a retired agent back."""
    agent = Client().agents.restore_agent(pb.RestoreAgentRequest(name=name)).agent
    show(as_json, _described(agent), f"Restored {agent.spec.name}.")

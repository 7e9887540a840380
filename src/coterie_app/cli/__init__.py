"""The `coterie` command. A subcommand's module is imported only when it is used, so that the command starts quickly."""

import importlib
import io
import os
import sys

import click

from coterie import __version__
from coterie.errors import CoterieError

_MODULES = {
    "servers": ("up", "serve"),
    "recovery": ("recover",),
    "hosts": ("status", "hosts"),
    "providers": ("provider",),
    "organization": ("apply", "diff", "export"),
    "agents": ("agents",),
    "runs": ("run", "chat", "runs", "sessions"),
    "teams": ("map", "reach"),
    "meetings": ("meet", "meetings"),
    "files": ("files",),
    "proposals": ("proposals",),
    "memory": ("memory",),
    "budgets": ("budgets", "usage", "pause", "resume"),
    "access": ("can-i", "audit"),
    "people": ("users", "whoami", "tokens"),
    "sign_in": ("login", "logout", "password"),
}
_COMMANDS = {command: module for module, commands in _MODULES.items() for command in commands}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            from coterie.names import did_you_mean

            ctx.fail(f"there is no command {cmd_name!r}{did_you_mean(cmd_name, _COMMANDS)}")
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        attribute = cmd_name.replace("-", "_")
        command: click.Command = getattr(module, attribute, None) or getattr(module, attribute + "_")
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="coterie")
def coterie() -> None:
    """Run an organization's AI agents. Start with `coterie up`."""


def _fail(message: str, code: int) -> int:
    from coterie_app.cli.output import printable

    print(f"coterie: {printable(message)}", file=sys.stderr)
    return code


def _invoke() -> int:
    try:
        code = coterie.main(prog_name="coterie", standalone_mode=False)
        sys.stdout.flush()
        return int(code or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "coterie"
        return _fail(f"{' '.join(error.format_message().split())}\nSee `{command} --help`.", 2)
    except CoterieError as error:
        return _fail(error.message, 1)
    except (click.Abort, KeyboardInterrupt):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        "".join(sys.argv).encode()
    except UnicodeEncodeError:
        sys.exit(_fail("an argument is not valid UTF-8", 2))
    sys.exit(_invoke())

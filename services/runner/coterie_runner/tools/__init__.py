"""The tools that agents can have. To add one, write it beside these and list it here."""

from coterie_runner.tools import delegation, files

TOOLS = {tool.offer.name: tool for tool in (files.files_list, files.files_read, delegation.delegate)}

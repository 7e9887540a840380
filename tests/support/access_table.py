"""The least role for each action in each mode. The tests hold the gate to it, and docs/access.md is made from it.

`python -m tests.support.access_table` rewrites the page.
"""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "access.md"
ROLES = ("viewer", "contributor", "editor", "manager")
MODES = ("personal+shared", "shared+personal", "personal", "shared")

# The last column is a run that acts as the agent: the role that its sponsor needs. `-` means nobody.
TABLE = """
see       -                       viewer       viewer       viewer   viewer       editor
chat      -                       viewer       viewer       viewer   editor       editor
read      knowledge/a             viewer       viewer       viewer   viewer       editor
write     knowledge/a             manager      manager      manager  manager      -
read      config/context/a        manager      manager      manager  manager      -
write     config/context/a        manager      manager      manager  manager      -
read      workspace/a             viewer       viewer       -        viewer       editor
write     workspace/a             contributor  contributor  -        contributor  editor
read      users/ME/workspace/a    viewer       viewer       viewer   -            -
write     users/ME/workspace/a    viewer       viewer       viewer   -            -
write     users/ME/context/a      viewer       viewer       viewer   -            -
read      users/OTHER/workspace/a -            -            -        -            -
write     users/OTHER/context/a   -            -            -        -            -
write     a                       viewer       contributor  viewer   contributor  editor
recall    -                       viewer       viewer       -        viewer       editor
remember  -                       editor       editor       -        editor       editor
delegate  -                       editor       editor       editor   editor       editor
meet      -                       editor       editor       editor   editor       editor
manage    -                       manager      manager      manager  manager      -
"""
ROWS = [(action, path.strip("-"), least) for action, path, *least in map(str.split, TABLE.strip().splitlines())]


def allows(least, role):
    return least != "-" and role is not None and ROLES.index(role) >= ROLES.index(least)


def with_table(page):
    head = ["action", *(f"`{mode}`" for mode in MODES), "as the agent"]
    rows = [[f"{action} `{path}`" if path else action, *least] for action, path, least in ROWS]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
    return re.sub(r"(?s)(<!-- table -->\n).*(<!-- /table -->)", lambda found: f"{found[1]}{table}\n{found[2]}", page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))

"""What happens to a run whose hosts keep dying under it.

Each death gives a strike to every session that was working on that host, and any progress clears them.
Suspects go to an isolated host in ever smaller groups, until the guilty one has killed it alone.
"""

SUSPECT = 2
ALONE = 4
GIVE_UP = 6

ERROR = "this run was stopped because its host died each time that it was tried, also when it ran alone"


def is_suspect(strikes: int) -> bool:
    return SUSPECT <= strikes < GIVE_UP


def group_size(strikes: int) -> int:
    return {SUSPECT: 64, SUSPECT + 1: 4}.get(strikes, 1)

"""What happens to a run whose hosts keep dying under it.

Each death gives a strike to every session that was working on that host, and any progress clears them.
Suspects go to an isolated host in ever smaller groups, until the guilty one has killed it alone.
"""

SUSPECT = 2
ALONE = 5
GIVE_UP = 7
# A group that has not killed the isolated host by then is joined by the next.
PROBATION_SECONDS = 2

ERROR = "this run was stopped because its host died each time that it was tried, also when it ran alone"


def is_suspect(strikes: int) -> bool:
    return SUSPECT <= strikes < GIVE_UP


def group_size(strikes: int, suspects: int) -> int:
    """All at first, as two deaths in a row are usually nobody's fault."""
    return suspects if strikes == SUSPECT else 1 if strikes >= ALONE else -(-suspects // 4)

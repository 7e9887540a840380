"""Makes sure that the servers' programs exist, and says where they are."""

import sys

from scripts.servers.programs import PACKAGES, MissingProgram, find

try:
    for name in PACKAGES:
        print(f"{name}: {find(name).path}")
except MissingProgram as error:
    sys.exit(str(error))

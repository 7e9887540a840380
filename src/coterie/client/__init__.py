"""The Python client. See docs/api.md.

`AsyncClient` is in `coterie.client.aio`, as its HTTP library is slow to import.
"""

from coterie.client.sync import Client
from coterie.errors import Code, CoterieError

__all__ = ["Client", "Code", "CoterieError"]

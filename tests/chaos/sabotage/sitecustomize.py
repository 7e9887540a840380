"""On the path of the fault test's Ray nodes: while the file named by BREAK_FENCE exists, hosts skip the fence."""

import os
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    from coterie_runner.records import Records

    fence = Records._owned

    def owned(self, connection, host, appends):
        return list(appends) if os.path.exists(os.environ["BREAK_FENCE"]) else fence(self, connection, host, appends)

    Records._owned = owned

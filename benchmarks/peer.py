"""One peer framework as a process, in the peers' environment: `python -m benchmarks.peer NAME MODEL_URL FOLDER`.

It reads `[workload, turns]` lines and prints the seconds that each took.
"""

import asyncio
import importlib
import json
import os
import sys
from pathlib import Path

import uvloop

from benchmarks.workloads import Workload, drive

NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


async def serve(name: str, model_url: str, folder: Path) -> None:
    # Frameworks log to standard output, which here carries the replies.
    replies, sys.stdout = sys.stdout, sys.stderr
    os.environ.update(NO_TELEMETRY)
    framework = importlib.import_module(f"benchmarks.frameworks.{name}")
    async with framework.agents(model_url + "/v1", folder) as turn:
        print(json.dumps("ready"), file=replies, flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            workload, turns = json.loads(line)
            print(json.dumps(await drive(turn, Workload(**workload), turns)), file=replies, flush=True)


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], sys.argv[2], Path(sys.argv[3])))

"""The scripted model server as a process. It prints its URL, then a tally for each line that it reads."""

import json
import sys

from benchmarks.workloads import ANSWER, COLLEAGUES, FILES, PERSONA, REPORT, SPLIT, TASK, TIERS, TOPIC, WORKLOADS
from tests.support.model_server import Answer, Call, ModelServer, Request


class Script:
    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, request: Request) -> Answer:
        self.calls += 1
        if not request.body.get("stream") or PERSONA not in request.system:
            raise ValueError("every call must be streamed and must carry the persona")
        if TASK in request.last_user:
            return Answer(REPORT)
        if TOPIC in request.system or TOPIC in request.messages[0].text:
            return Answer(ANSWER)
        if SPLIT in request.last_user:
            return _branch(request)
        (workload,) = (workload for workload in WORKLOADS.values() if workload.prompt in request.last_user)
        results = [result.text for result in request.results]
        if workload.agent == "reader":
            _expect(results, list(FILES.values())[: len(results)])
            if len(results) < len(FILES):
                return Answer(calls=[Call("files_read", {"path": list(FILES)[len(results)]})])
        elif workload.agent == "lead":
            if not results:
                return Answer(calls=[Call("delegate", {"to": name, "task": TASK}) for name in COLLEAGUES])
            _expect(results, [REPORT] * len(COLLEAGUES))
        return Answer(ANSWER, pace=workload.pace)


def _branch(request: Request) -> Answer:
    fan_outs = request.last_user.partition(SPLIT)[2].partition(".")[0].split()
    if fan_outs:
        children, below = int(fan_outs[0]), fan_outs[1:]
        if not request.results:
            task = {"to": TIERS[-len(fan_outs)], "task": f"{SPLIT} {' '.join(below)}."}
            return Answer(calls=[Call("delegate", task) for _ in range(children)])
        _expect([result.text for result in request.results], [ANSWER] * children)
    return Answer(ANSWER)


def _expect(results: list[str], wanted: list[str]) -> None:
    for result, text in zip(results, wanted, strict=True):
        if text not in result:
            raise ValueError(f"a tool gave a wrong result: {result[:300]!r}")


def main() -> None:
    with ModelServer() as server:
        server.script = script = Script()
        server.record = False
        print(json.dumps(server.url), flush=True)
        for _ in sys.stdin:
            problems = [*server.rejected, *map(repr, server.errors)]
            print(json.dumps({"calls": script.calls, "problems": problems[:3]}), flush=True)


if __name__ == "__main__":
    main()

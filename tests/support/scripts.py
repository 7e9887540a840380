"""Scripts for the model server, and readings of event streams, that several tests share."""

from tests.support.model_server import Answer, Call


def calling(name, **arguments):
    return Answer(calls=[Call(name, arguments)])


def delegating(*colleagues, task="Do your part."):
    return Answer(calls=[Call("delegate", {"to": name, "task": task}) for name in colleagues])


def then_report(first):
    """Answers with `first`, and after the tool results with their text."""
    return lambda request: " | ".join(result.text for result in request.results) if request.results else first


def by_persona(**scripts):
    """Each agent's persona starts with a word that picks its script, or its one answer."""

    def script(request):
        chosen = scripts[request.system.split()[0]]
        return chosen(request) if callable(chosen) else chosen

    return script


def chairing(*rounds):
    """A facilitator who gives the floor to each of these lists in turn, and then ends the meeting."""

    def script(request):
        done = sum(message.role == "assistant" for message in request.messages)
        if done < len(rounds) and "meeting_direct" in request.tools:
            return Answer(f"Over to you {done}.", calls=[Call("meeting_direct", {"to": list(rounds[done])})])
        return calling("meeting_end", summary="We agreed.", decisions=["Ship"], action_items=["Tag it"])

    return script


def startup_company(request):
    """Plays the agents of examples/startup."""
    if "meeting_start" not in request.tools:
        if not request.results:
            return calling("files_list")
        if len(request.results) == 1:
            return calling("files_read", path=request.results[0].text.split()[0])
        return f"Status: {request.results[1].text.splitlines()[0]}"
    if not request.results:
        return calling("files_read", path="knowledge/launch-plan.md")
    if len(request.results) == 1:
        return delegating("engineer", "marketer")
    return "Two things are left. " + " ".join(result.text for result in request.results[1:])


def kinds(events):
    return [event.WhichOneof("kind") for event in events]


def shown_text(events):
    """What a watcher who obeys `discard` is left with."""
    kept, current = "", ""
    for event in (event for event in events if not event.run):
        current += event.text
        if event.HasField("discard"):
            current = ""
        elif event.HasField("message_end"):
            kept, current = kept + current, ""
    return kept + current


def read_until(events, kind):
    seen = [next(events)]
    while not seen[-1].HasField(kind):
        seen.append(next(events))
    return seen

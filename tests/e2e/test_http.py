"""The gateway, through the official OpenAI client and through a Connect client that is not Coterie's."""

import json

import grpc
import openai
import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.compat import google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from coterie import limits
from coterie.rpc.calling import bearer
from coterie.v1 import runs_pb2 as pb
from coterie.v1.runs_pb2_grpc import RunnerServiceStub
from tests.support.install import eventually, unique
from tests.support.model_server import Answer, Call, Fail
from tests.support.scripts import by_persona, delegating, shown_text

HELLO = [{"role": "user", "content": "Hello."}]


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.mark.both_setups
@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_is_a_recorded_run_whose_usage_covers_the_tree(admin, model, stream):
    worker = admin.agent(persona="worker")
    lead = admin.lead(worker, persona="lead")
    asking = Answer(calls=delegating(worker).calls, usage=(10, 1))
    model.script = by_persona(
        worker=Answer("ok", usage=(100, 2)),
        lead=lambda r: Answer("All done ✓", usage=(1000, 4)) if r.results else asking,
    )
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    raw = admin.openai().chat.completions.with_raw_response.create(model=lead.upper(), messages=HELLO, **options)

    if stream:
        *chunks, answer = raw.parse()
        assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == ("All done ✓", "stop")
    else:
        answer = raw.parse()
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("All done ✓", "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.model) == (1110, 7, lead)
    run = admin.show(raw.headers["X-Coterie-Run"])
    assert (run.output, run.session) == ("All done ✓", raw.headers["X-Coterie-Session"])


def test_a_session_starts_from_the_messages_sent_and_a_header_continues_it(admin, model, wire):
    agent, create = (
        admin.agent(model=wire, persona="Persona."),
        admin.openai().chat.completions.with_raw_response.create,
    )
    messages = [
        {"role": "system", "content": "Answer in French."},
        {"role": "user", "content": [{"type": "text", "text": "One"}]},
        {"role": "assistant", "content": "Un"},
        {"role": "user", "content": "Two"},
    ]
    session = create(model=agent, messages=messages, temperature=0).headers["X-Coterie-Session"]
    create(model=agent, messages=[*messages, *HELLO], extra_headers={"X-Coterie-Session": session})

    assert model.requests[1].system == "Persona.\n\nAnswer in French."
    assert [message.text for message in model.requests[1].messages] == ["One", "Un", "Two", "ok", "Hello."]


def test_a_retry_after_text_has_gone_out_ends_the_stream_and_names_the_run(admin, model, hold):
    model.play(Answer("wrong start of text", hold=hold, hold_after=1, cut_after=1), "Right.")
    stream = admin.openai().chat.completions.create(model=admin.agent(), messages=HELLO, stream=True)
    run = stream.response.headers["X-Coterie-Run"]
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    hold.set()
    with pytest.raises(openai.APIError, match=run):
        list(stream)
    assert admin.wait(pb.Run(id=run)).output == "Right."


def test_a_request_that_was_sent_no_text_rides_through_retries(admin, model):
    create, agent = admin.openai().chat.completions.create, admin.reader()
    model.play(Answer("wrong start", cut_after=1), "Right.")
    assert create(model=agent, messages=HELLO).choices[0].message.content == "Right."

    model.play(Fail(500), Answer("Looking.", calls=[Call("files_list", {})]), Fail(503), "Right.")
    assert text_of(create(model=agent, messages=HELLO, stream=True)) == "Looking.\n\nRight."


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_run_is_an_error_that_the_client_does_not_repeat(admin, model, stream):
    model.play(Fail(400, "no such model"))
    with pytest.raises(openai.APIError, match="no such model"):
        list(admin.openai().chat.completions.create(model=admin.agent(), messages=HELLO, stream=stream))
    assert len(model.requests) == 1


def test_a_run_outlives_its_client_and_an_idempotency_key_finds_it_again(admin, model, hold):
    model.play(Answer("Still here", hold=hold))
    request = {"model": admin.agent(), "messages": HELLO, "extra_headers": {"Idempotency-Key": unique("key")}}
    admin.openai().chat.completions.create(**request, stream=True).close()
    eventually(lambda: model.requests)
    hold.set()
    assert admin.openai().chat.completions.create(**request).choices[0].message.content == "Still here"
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("body", "status", "error"),
    [
        (b"{", 400, "not a chat request"),
        (b"\xff\xfe", 400, "not a chat request"),
        (b'{"x":' + b"[" * 100_000, 400, "not a chat request"),
        (b'{"model": "a", "messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not a chat request"),
        (b" " * (limits.REQUEST_BYTES + 1), 400, "16 MB"),
        ({"messages": []}, 400, "last message"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ({"tools": [{}]}, 400, "its own tools"),
        ({"n": 2}, 400, "one answer"),
        ({"model": "nobody"}, 404, "no agent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_completion_request_gets_an_openai_error(admin, body, status, error):
    if isinstance(body, dict):
        body = json.dumps({"model": admin.agent(), "messages": HELLO} | body)
    response = admin.http().post("/v1/chat/completions", content=body)
    assert response.status_code == status and error in response.json()["error"]["message"]


def test_models_are_the_agents_that_the_caller_may_use(install, admin):
    visible, hidden = admin.agent(), admin.agent(visibility="VISIBILITY_RESTRICTED")
    client = install.person().openai()
    listed = [entry.id for entry in client.models.list()]
    assert visible in listed and hidden not in listed and client.models.retrieve(visible).id == visible
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve(hidden)


def test_the_api_is_connect_json(install, admin, model):
    def method(name, request, response, stream_type):
        return MethodInfo(
            name=name,
            service_name="coterie.v1.RunnerService",
            input=request,
            output=response,
            stream_type=stream_type,
            idempotency_level=IdempotencyLevel.UNKNOWN,
        )

    model.play("Über alles.")
    headers = {"authorization": f"Bearer {admin.token}"}
    start = method("StartRun", pb.StartRunRequest, pb.StartRunResponse, StreamType.SERVER_STREAM)
    get = method("GetRun", pb.GetRunRequest, pb.GetRunResponse, StreamType.UNARY)
    with ConnectClientSync(install.url, codec=google_protobuf_json_codec()) as client:
        request = pb.StartRunRequest(agent=admin.agent(), text="Go.")
        responses = client.execute_server_stream(request=request, method=start, headers=headers)
        events = [event for response in responses for event in response.update.events]
        assert shown_text(events) == "Über alles."
        run = client.execute_unary(request=pb.GetRunRequest(id=events[0].accepted.id), method=get, headers=headers).run
        assert run == events[-1].finished
        with pytest.raises(ConnectError, match="no agent"):
            list(client.execute_server_stream(request=pb.StartRunRequest(text="Go."), method=start, headers=headers))
        with pytest.raises(ConnectError, match="no token"):
            client.execute_unary(request=pb.GetRunRequest(), method=get)


@pytest.mark.parametrize(
    ("method", "content_type", "body", "status", "code"),
    [
        ("AgentService/GetAgent", "application/json", '{"name": "nobody"}', 404, "not_found"),
        ("AgentService/GetAgent", "application/json", '{"nmae": "a"}', 400, "invalid_argument"),
        ("AgentService/GetAgent", "application/json", "[" * 100_000, 400, "invalid_argument"),
        ("AgentService/GetAgent", "application/json", "7", 400, "invalid_argument"),
        ("AgentService/GetAgent", "application/proto", "\xff\xff", 400, "invalid_argument"),
        ("AgentService/GetAgent", "text/plain", "{}", 415, "invalid_argument"),
        ("AgentService/Nothing", "application/json", "{}", 404, "unimplemented"),
        ("RunnerService/ListRuns", "application/json", '{"page_token": "x"}', 400, "invalid_argument"),
    ],
    ids=range(8),
)
def test_a_bad_connect_request_gets_a_connect_error(admin, method, content_type, body, status, code):
    response = admin.http().post(f"/coterie.v1.{method}", content=body, headers={"Content-Type": content_type})
    assert (response.status_code, response.json()["code"]) == (status, code)


def test_grpc_has_the_api_with_health_and_reflection(install, admin, model):
    with grpc.insecure_channel(install.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="coterie.v1.AgentService")
        )
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert "coterie.v1.RunnerService" in ProtoReflectionDescriptorDatabase(channel).get_services()
        request = pb.StartRunRequest(agent=admin.agent(), text="Go.")
        *_, last = RunnerServiceStub(channel).StartRun(request, metadata=bearer(admin.token))
        assert last.update.events[-1].finished.output == "ok"


@pytest.mark.both_setups
def test_health_and_metrics(admin, model):
    def completed():
        families = list(text_string_to_metric_families(admin.http().get("/metrics").text))
        assert all(family.name.startswith("coterie_") for family in families)
        samples = [s for family in families for s in family.samples if s.name == "coterie_runs_total"]
        return sum(sample.value for sample in samples if sample.labels["status"] == "completed")

    before = completed()
    admin.run(admin.agent(), "Go.")
    assert completed() == before + 1
    assert [admin.http().get(path).status_code for path in ("/healthz", "/readyz", "/")] == [200] * 3

"""A running Coterie as tests use it: its clients, its command and its model server."""

import itertools
import json
import os
import signal
import ssl
import subprocess
import time
from contextlib import closing
from pathlib import Path

import httpx2
import openai

from coterie.client import Client
from coterie.v1 import agents_pb2, files_pb2, meetings_pb2, people_pb2, providers_pb2, runs_pb2
from scripts.cluster import COTERIE, NO_KEYS, answers
from scripts.servers import Process, free_port

KEY = "sk-test-6f1d2c9e8b7a4f30"
_numbers = itertools.count(1)


def unique(prefix):
    return f"{prefix}{next(_numbers)}"


def eventually(check, timeout=30):
    """The first truthy result of `check`."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.03)
    return result


def write_tree(root: Path, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


class Up(Process):
    """`coterie up` in a folder of its own."""

    stop_signal = signal.SIGINT

    def __init__(self, folder: Path, *flags, env=None, command=COTERIE):
        self.folder, self.data, self.port = folder, folder / "data", free_port(2)
        self.url = f"http://127.0.0.1:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(
            [*command, "up", "--data", self.data, "--port", str(self.port), *flags],
            folder / "up.log",
            env={**NO_KEYS, "XDG_CONFIG_HOME": str(folder / "config"), **(env or {})},
            cwd=folder,
            ready=lambda: answers(self.url),
        )

    def install(self, model):
        token = (self.data / "admin.token").read_text().strip()
        return Install(self.url, token, self.folder, model, grpc_address=f"127.0.0.1:{self.port + 1}")


class Person:
    """Someone who is signed in. Calls that are not defined here go to their client."""

    def __init__(self, install, name, token):
        self.install, self.name, self.token = install, name, token
        self.client = Client(install.url, token)

    def __getattr__(self, name):
        return getattr(self.client, name)

    def agent(self, name=None, *, files=None, **spec):
        """Creates an agent, and returns its name."""
        spec = agents_pb2.AgentSpec(name=name or unique("agent"), **spec)
        self.agents.create_agent(agents_pb2.CreateAgentRequest(spec=spec))
        for path, content in (files or {}).items():
            self.put(spec.name, path, content)
        return spec.name

    def reader(self, **spec):
        return self.agent(tools=["files"], permissions={"read_workspace": True}, **spec)

    def lead(self, *colleagues, **spec):
        return self.agent(tools=["delegation"], delegates_to=colleagues, **spec)

    def change(self, name, **fields):
        spec = self.agents.get_agent(agents_pb2.GetAgentRequest(name=name)).agent.spec
        for field in fields:
            spec.ClearField(field)
        spec.MergeFrom(agents_pb2.AgentSpec(**fields))
        return self.agents.update_agent(agents_pb2.UpdateAgentRequest(spec=spec)).agent

    def put(self, agent, path, content):
        data = content if isinstance(content, bytes) else content.encode()
        first = files_pb2.PutFileRequest(agent=agent, path=path, size=len(data))
        rest = (files_pb2.PutFileRequest(data=data[at : at + 2**20]) for at in range(0, len(data), 2**20))
        return self.files.put_file([first, *rest]).file

    def get(self, agent, path):
        return b"".join(r.data for r in self.files.get_file(files_pb2.GetFileRequest(agent=agent, path=path)))

    def ls(self, agent, path=""):
        return [file.path for file in self.files.list_files(files_pb2.ListFilesRequest(agent=agent, path=path)).files]

    def start(self, agent, text="Go.", **request):
        """Starts a run and leaves it."""
        with closing(self.events(runs_pb2.StartRunRequest(agent=agent, text=text, **request))) as events:
            return next(events).accepted

    def watch(self, run, detail=runs_pb2.DETAIL_RUN):
        return self.events(runs_pb2.WatchRunRequest(id=run.id, detail=detail))

    def wait(self, run):
        return list(self.watch(run, runs_pb2.DETAIL_OUTCOME))[-1].finished

    def show(self, run):
        return self.runner.get_run(runs_pb2.GetRunRequest(id=getattr(run, "id", run))).run

    def cancel(self, run):
        return self.runner.cancel_run(runs_pb2.CancelRunRequest(id=getattr(run, "id", run))).run

    def convene(self, facilitator, *participants, topic="The topic.", **settings):
        request = meetings_pb2.StartMeetingRequest(
            facilitator=facilitator, participants=participants, topic=topic, **settings
        )
        return self.meetings.start_meeting(request).meeting

    def attend(self, meeting):
        """The whole meeting, once it has ended."""
        list(self.meeting_updates(meeting.id))
        return self.meetings.get_meeting(meetings_pb2.GetMeetingRequest(id=meeting.id)).meeting

    def meet(self, *agents, **settings):
        return self.attend(self.convene(*agents, **settings))

    def hosts(self):
        return list(self.runner.get_status(runs_pb2.GetStatusRequest()).hosts)

    def http(self):
        verify = ssl.create_default_context(cafile=self.install.ca) if self.install.ca else False
        headers = {"Authorization": f"Bearer {self.token}"}
        return httpx2.Client(base_url=self.install.url, headers=headers, verify=verify, trust_env=False, timeout=60)

    def openai(self):
        return openai.OpenAI(base_url=f"{self.install.url}/v1", api_key=self.token, http_client=self.http())

    def environment(self, **more):
        login = {"COTERIE_URL": self.install.url, "COTERIE_TOKEN": self.token}
        return {**os.environ, **login, "XDG_CONFIG_HOME": str(self.install.folder / "logins" / self.name), **more}

    def cli(self, *arguments, code=0, stdin=b"", env=None):
        command = [*COTERIE, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, env=self.environment(**env or {}), timeout=120)
        done.out, done.err = done.stdout.decode(errors="replace"), done.stderr.decode()
        assert (done.returncode, "Traceback" in done.err) == (code, False), done.err
        return done

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)


class Install:
    def __init__(self, url, token, folder, model, *, grpc_address="", ca=""):
        self.url, self.folder, self.model, self.grpc_address, self.ca = url, folder, model, grpc_address, ca
        self.admin = Person(self, "admin", token)

    def provider(self, name=None, kind="openai", key=KEY, model="m", **settings):
        """Adds a provider on the model server, and returns its model as PROVIDER/MODEL."""
        provider = providers_pb2.Provider(
            name=name or unique("provider"),
            kind=f"PROVIDER_KIND_{kind.upper()}",
            model=model,
            base_url=self.model.url + ("/v1" if kind == "openai" else ""),
            models={model: settings} if settings else {},
        )
        self.admin.providers.add_provider(providers_pb2.AddProviderRequest(provider=provider, key=key, skip_check=True))
        return f"{provider.name}/{model}"

    def with_providers(self):
        self.provider("openai", "openai")
        self.provider("anthropic", "anthropic")
        return self

    def person(self, role="member"):
        invite = people_pb2.InviteUserRequest(name=unique("person"), role=f"PLATFORM_ROLE_{role.upper()}")
        code = self.admin.people.invite_user(invite).code
        answer = Client(self.url, "").people.redeem_invite(people_pb2.RedeemInviteRequest(code=code))
        return Person(self, answer.user.name, answer.token)

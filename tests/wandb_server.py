"""As much of W&B's server as its real client needs, on loopback. It keeps what it is sent."""

import gzip
import json
import re
import threading
from base64 import b64decode
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, TOKEN = "k" * 40, "from-the-identity-token"
ENTITY = {"id": "entity", "name": "team"}


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    files: dict = field(default_factory=lambda: defaultdict(dict))
    """Of each streamed file, the lines by their number."""
    exit_codes: list = field(default_factory=list)

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.files["wandb-history.jsonl"].items())]

    @property
    def summary(self):
        lines = self.files["wandb-summary.json"]
        return json.loads(lines[max(lines)]) if lines else {}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.uploads, self.committed = defaultdict(Run), {}, []
        self.sweep, self.due = None, []
        """The config of a W&B sweep, and the parameters of the runs that its agent is still to get."""
        self.hangs = lambda: False
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *args):
        """A client that has given up closes its connection."""

    def answer(self, query, given):
        field = re.search(r"\{\s*(\w+)", query)[1]
        return {field: getattr(self, f"_{field}", lambda given: None)(given)}

    def _viewer(self, given):
        person = {"id": "user", "username": "user", "name": "user", "email": "user@localhost", "admin": False}
        return {
            **person,
            "entity": "team",
            "flags": "{}",
            "teams": {"edges": []},
            "deletedAt": None,
            "apiKeys": None,
        }

    def _serverInfo(self, given):
        return {"features": [], "cliVersionInfo": {"max_cli_version": "1.0.0"}}

    def _upsertBucket(self, given):
        name = given.get("name") or given["id"]
        is_new, run = name not in self.runs, self.runs[name]
        run.fields |= {key: value for key, value in given.items() if value is not None}
        project = {"id": "project", "name": run.fields.get("project"), "entity": ENTITY}
        return {"bucket": {**self._bucket(name), "project": project}, "inserted": is_new}

    def _model(self, given):
        name = given.get("name")
        found = {"id": "project", "name": given.get("project"), "entity": ENTITY}
        return found | {"bucket": self._bucket(name) if name in self.runs else None}

    def _project(self, given):
        sweep = {"id": "sweep", "name": "sweep", "state": "RUNNING", "config": self.sweep, "runs": {"edges": []}}
        return {"run": {"stopped": False}, "sweep": sweep, "artifact": None}

    def _bucket(self, name):
        run = self.runs[name]
        return {
            "id": name,
            "name": name,
            "displayName": run.fields.get("displayName", name),
            "config": run.fields.get("config", "{}"),
            "summaryMetrics": json.dumps(run.summary),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "historyLineCount": len(run.history),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
            "wandbConfig": '{"t": {}}',
        }

    def _upload(self, name):
        return {"id": name, "name": name, "uploadUrl": f"{self.url}/upload/{name}", "uploadHeaders": []}

    def _createRunFiles(self, given):
        return {"runID": "run", "uploadHeaders": [], "files": list(map(self._upload, given["files"]))}

    def _createArtifact(self, given):
        return {"artifact": {"id": "artifact", "state": "PENDING", "artifactSequence": {"latestArtifact": None}}}

    def _createArtifactManifest(self, given):
        return {"artifactManifest": {"id": "manifest", "file": self._upload("manifest")}}

    def _createArtifactFiles(self, given):
        files = [self._upload(f"artifact/{file['name']}") for file in given["input"]["artifactFiles"]]
        return {"files": {"edges": [{"node": file | {"artifact": {"id": "artifact"}}} for file in files]}}

    def _commitArtifact(self, given):
        self.committed.append(given)
        return {"artifact": {"id": "artifact", "digest": ""}}

    def _upsertSweep(self, given):
        self.sweep = given["config"]
        project = {"id": "project", "name": given["projectName"], "entity": ENTITY}
        return {"sweep": {"name": "sweep", "project": project}, "configValidationWarnings": []}

    def _createAgent(self, given):
        return {"agent": {"id": "agent"}}

    def _agentHeartbeat(self, given):
        commands = []
        if self.due and not json.loads(given["runState"]):
            arguments = {name: {"value": value} for name, value in self.due.pop().items()}
            commands = [{"type": "run", "run_id": f"trial{len(self.due)}", "program": "", "args": arguments}]
        return {"agent": {"id": "agent"}, "commands": json.dumps(commands)}


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.uploads[self.path.removeprefix("/upload/")] = self._body()
        self._send({})

    def do_POST(self):
        body, server = self._body(), self.server
        if server.hangs():
            server.closed.wait()
        elif self.path == "/oidc/token":
            self._send({"access_token": TOKEN, "expires_in": 3600})
        elif not self._is_logged_in():
            self._send({"errors": [{"message": "not logged in"}]}, 401)
        elif self.path == "/graphql":
            request = json.loads(body)
            self._send({"data": server.answer(request["query"], request.get("variables") or {})})
        elif self.path.endswith("/file_stream"):
            request, run = json.loads(body), server.runs[self.path.split("/")[-2]]
            for name, part in request.get("files", {}).items():
                run.files[name] |= dict(enumerate(part["content"], part["offset"]))
            run.exit_codes += [request["exitcode"]] if request.get("complete") else []
            self._send({})
        else:
            self._send({}, 404)

    def log_message(self, *args):
        pass

    def _is_logged_in(self):
        kind, _, secret = self.headers.get("Authorization", "").partition(" ")
        return b64decode(secret).decode() == f"api:{KEY}" if kind == "Basic" else secret == TOKEN

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _send(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

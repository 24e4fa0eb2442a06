"""A stand-in for the Hugging Face Hub on the loopback address, to which its real client can upload."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_for_tests", "owner"


class Hub(ThreadingHTTPServer):
    """`branches[repository, branch]` has the files. A commit waits for `open`, and fails if `is_full`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.private, self.messages = {}, {}, []
        self.open, self.is_full = threading.Event(), False
        self.open.set()
        self.outage = {}  # The status that a download of each of these files gets.

    def download(self, repository, folder, branch="main"):
        for name, content in self.branches[repository, branch].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, answer = (
            self._answer(urlsplit(self.path).path, body) if is_known else (401, {"error": "Who?"})
        )
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        asked = re.fullmatch(r"/(.+?/.+?)/resolve/[^/]+/(.+)", self.path)
        if not asked:
            return self.do_POST()
        content = self.server.branches[asked[1], "main"].get(asked[2])
        status = self.server.outage.get(asked[2], 404 if content is None else 200)
        content = content if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        if status == 404 and asked[2] not in self.server.outage:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _answer(self, path, body):
        hub = self.server
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            repository = f"{asked['organization'] or USER}/{asked['name']}"
            hub.private.setdefault(
                repository, asked.get("visibility") == "private" or asked.get("private", False)
            )
            hub.branches.setdefault((repository, "main"), {})
            return 200, {"url": f"{hub.url}/{repository}"}
        repository, verb, branch = map(
            unquote, re.fullmatch(r"/api/models/(.+?/.+?)/(\w+)/([^/]+)", path).groups()
        )
        if verb == "branch":
            hub.branches.setdefault((repository, branch), dict(hub.branches[repository, "main"]))
            return 200, {}
        files = hub.branches[repository, branch]
        if verb == "tree":
            return 200, [
                {"type": "file", "path": name, "size": len(files[name]), "oid": ""} for name in files
            ]
        if verb == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": each["path"]} | mode for each in json.loads(body)["files"]]}
        return self._commit(repository, files, body)

    def _commit(self, repository, files, body):
        hub = self.server
        assert hub.open.wait(60)
        if hub.is_full:
            return 400, {"error": "The storage limit is reached."}
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "header":
                hub.messages.append(value["summary"])
            elif line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            else:
                del files[value["path"]]
        commit = hashlib.sha1(body).hexdigest()
        return 200, {"commitUrl": f"{hub.url}/{repository}/commit/{commit}", "commitOid": commit}

"""As much of the hub's HTTP interface as a download needs, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        """The contents of its one repository, owner/repo, by file name."""
        self.refusal = None
        """The status and error code with which it answers downloads, if it refuses them."""
        self.downloads = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        file = re.fullmatch(f"/owner/repo/resolve/{COMMIT}/(.+)", self.path)
        if self.path.partition("?")[0] == "/api/models/owner/repo":
            siblings = [{"rfilename": name} for name in hub.files]
            self._reply(200, json.dumps({"id": "owner/repo", "sha": COMMIT, "siblings": siblings}).encode())
        elif not file:
            self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.refusal:
            status, code = hub.refusal
            self._reply(status, b"", {"X-Error-Code": code})
        else:
            if self.command == "GET":
                hub.downloads.append(file[1])
            body = hub.files[file[1]]
            self._reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def _reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

"""A model hub on a local port, which serves folders and can be made to fail."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class LocalHub(ThreadingHTTPServer):
    """`fault` is None, "hang", "trickle", or a status. It applies to the paths that contain `faulty`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.commit, self.paths = {}, "a" * 40, []
        self.fault, self.faulty, self.error_code = None, "", ""
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        """From now on, connections are refused."""
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.paths.append(path)
        fault = hub.fault if hub.faulty in f"{self.command} {path}" else None
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/")
        folder = hub.models.get(f"{owner}/{model}")
        if fault in ("hang", "trickle"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: " if fault == "trickle" else b"")
            while not hub.closed.wait(0.02):
                self.wfile.write(b"." if fault == "trickle" else b"")
        elif fault:
            self.reply(fault, b"", {"X-Error-Code": hub.error_code})
        elif folder is None:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif rest[1:] and rest[1] not in ("main", hub.commit):
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api"):
            names = [str(each.relative_to(folder)) for each in Path(folder).rglob("*") if each.is_file()]
            siblings = [{"rfilename": name} for name in names]
            self.reply(200, json.dumps({"id": model, "sha": hub.commit, "siblings": siblings}).encode(), {})
        elif (file := Path(folder, *rest[2:])).is_file():
            body = file.read_bytes()
            self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": hub.commit})
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

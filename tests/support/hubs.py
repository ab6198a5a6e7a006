"""A Hugging Face hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import threading


class Hub(http.server.ThreadingHTTPServer):
    """It serves folders, by model and revision, and lists what it was asked for."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.models, self.asked, self.fetched = cache, {}, [], []
        # By a file's name: the size that it is said to have until it is fetched.
        self.stated_bytes = {}
        self.env = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_CACHE": str(cache)}

    def publish(self, model, folder, revision="main"):
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self.models.setdefault(model, {}).update(dict.fromkeys([revision, commit], (commit, folder)))


@contextlib.contextmanager
def running_hub(cache):
    with Hub(cache) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        match = re.match(r"(?:/api/models)?/(.+?)/(tree|resolve)/([^/?]+)/?([^?]*)", self.path)
        model, action, revision, name = match.groups() if match else [""] * 4
        if model.startswith("mirrored/"):
            return self._reply(403, {})
        if revision not in self.server.models.get(model, {}):
            return self._reply(
                404, {"X-Error-Code": "RevisionNotFound" if model in self.server.models else "RepoNotFound"}
            )
        commit, folder = self.server.models[model][revision]
        if action == "tree":
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return self._reply(200, {}, json.dumps(files).encode())
        if not (folder / name).exists():
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = (folder / name).read_bytes()
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        if self.command == "GET":
            self.server.fetched.append(self.path)
        elif name in self.server.stated_bytes:
            headers["X-Linked-Size"] = self.server.stated_bytes[name]
        return self._reply(200, headers, body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

"""A Hugging Face hub on a loopback port, which serves folders to the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

COMMIT, TAGGED = "1" * 40, "2" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories: dict[str, Path] = {}
        self.tags: dict[tuple[str, str], Path] = {}  # at most one for each repository
        self.forbidden: set[str] = set()
        self.requests = 0
        self.downloads: list[str] = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path)
        api, name, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if name not in self.server.repositories:
            return self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        folder, commit = self.server.repositories[name], COMMIT
        if (revision := [*rest.split("/"), "main", "main"][2]) not in ("main", COMMIT):
            if (name, revision) not in self.server.tags and revision != TAGGED:
                return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
            commit = TAGGED
            folder = next(at for (owner, _), at in self.server.tags.items() if owner == name)
        if api:
            tree = [_entry(file, folder) for file in folder.rglob("*") if file.is_file()]
            reply = tree if rest.startswith("/tree") else {"id": name, "sha": commit}
            return self._send(200, json.dumps(reply).encode())
        file = folder / rest.split("/", 3)[3]
        if file.name in self.server.forbidden:
            return self._send(403, b"{}")
        content = file.read_bytes()
        headers = {"ETag": _entry(file, folder)["oid"], "X-Repo-Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "GET":
            self.server.downloads.append(f"{name}/{file.name}")
        return self._send(200, content, headers)

    do_HEAD = do_GET

    def _send(self, status: int, body: bytes, headers=None) -> None:
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args) -> None:
        pass


def _entry(file: Path, folder: Path) -> dict:
    oid = hashlib.sha1(file.read_bytes()).hexdigest()
    return {
        "type": "file",
        "path": str(file.relative_to(folder)),
        "size": file.stat().st_size,
        "oid": oid,
    }


@contextmanager
def local_hub(cache: Path):
    """Point huggingface_hub at a new, empty hub, and at an empty cache."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

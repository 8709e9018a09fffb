"""A small stand-in for the Hub on 127.0.0.1, for the tests and the benchmark."""

import json
import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_WHOLE_FILE_BYTES = 2**28  # a sparse shard is never sent whole


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Hub

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def reply(self, status: int, body: bytes = b"", **headers: object) -> None:
        self.server.wait_for_link(0 if self.command == "HEAD" else len(body))
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
            self.server.bytes_sent += len(body)

    def _file(self, path: Path) -> None:
        size = path.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, last = (int(asked[1]), min(int(asked[2]), size - 1)) if asked else (0, size - 1)
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(min(last + 1 - start, _WHOLE_FILE_BYTES))
        extra = {"Content_Range": f"bytes {start}-{last}/{size}"} if asked else {}
        self.reply(
            206 if asked else 200, body, X_Repo_Commit=self.server.commit, ETag=size, **extra
        )

    def do_GET(self) -> None:
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        if self.server.intercept(self):
            return None
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?", path
        )
        if not match or not (folder := self.server.root / match[2]).is_dir():
            return self.reply(401, X_Error_Code="RepoNotFound")
        if match[4] not in (None, "main", self.server.commit):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = (
            {f.relative_to(folder).as_posix(): f for f in folder.rglob("*") if f.is_file()}
            if match[1]
            else {}
        )
        if match[3] == "tree":
            tree = [
                {"type": "file", "path": n, "size": f.stat().st_size, "oid": ""}
                for n, f in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if match[1]:
            info = {
                "id": match[2],
                "sha": self.server.commit,
                "siblings": [{"rfilename": n} for n in files],
            }
            return self.reply(200, json.dumps(info).encode())
        if (folder / match[5]).is_file():
            return self._file(folder / match[5])
        return self.reply(404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    """Serves `root/org/name`. `intercept` may answer a request itself, and then returns True."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.root = root
        self.commit = "a" * 40
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[tuple[str, str | None]] = []
        self.bytes_sent = 0
        self.latency_s, self.bits_per_s = 0.0, math.inf
        self._link_free_at, self._link = 0.0, threading.Lock()
        self.intercept: Callable[[Request], object] = lambda request: False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def wait_for_link(self, size_bytes: int) -> None:
        """Each reply waits one round trip, and all of them share the link's rate."""
        time.sleep(self.latency_s)
        with self._link:
            start = max(self._link_free_at, time.monotonic())
            done = self._link_free_at = start + 8 * size_bytes / self.bits_per_s
        time.sleep(max(done - time.monotonic(), 0))

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

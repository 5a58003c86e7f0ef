"""Serves a folder's files for reading, by the protocol of S3, as if from afar.

The emulators that the tests use read a whole object for each range, or take most of two cores.
"""

import contextlib
import http.server
import json
import re
import threading
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DELAY_SECONDS = 0.03  # Before each answer.
BYTES_A_SECOND = 100e6  # On each connection.
_CHUNK = 2**20


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Server

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        url, root = urllib.parse.urlsplit(self.path), self.server.root
        prefix = urllib.parse.parse_qs(url.query).get("prefix", [""])[0]
        if url.path == "/counts":
            return self._send(json.dumps(self.server.counts).encode())
        time.sleep(DELAY_SECONDS)
        self.server.count(requests=1)
        if prefix:
            found = {
                f"{prefix}{x.name}": x.stat().st_size for x in sorted((root / prefix).iterdir())
            }
            return self._send(_listing(found).encode())
        path = root / urllib.parse.unquote(url.path.removeprefix("/bucket/"))
        size, span = path.stat().st_size, re.findall(r"\d+", self.headers.get("Range", ""))
        start, stop = int((span or [0])[0]), min(int((span[1:] or [size])[0]) + 1, size)
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("ETag", '"0-2"')
        self.end_headers()
        with path.open("rb") as file, contextlib.suppress(ConnectionError):
            for at in range(start, stop, _CHUNK) if self.command == "GET" else ():
                time.sleep((length := min(_CHUNK, stop - at)) / BYTES_A_SECOND)
                self.server.count(bytes=self.connection.sendfile(file, at, length))
        return None

    do_HEAD = do_GET

    def _send(self, content: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def _listing(sizes: dict[str, int]) -> str:
    entries = (f"<Key>{x}</Key><Size>{n}</Size><ETag>0-2</ETag>" for x, n in sizes.items())
    contents = "".join(f"<Contents>{entry}</Contents>" for entry in entries)
    return f"<ListBucketResult>{contents}</ListBucketResult>"


class Server(http.server.ThreadingHTTPServer):
    """GET /counts gives the requests and the bytes so far."""

    request_queue_size = 512

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.counts, self._lock = root, {"requests": 0, "bytes": 0}, threading.Lock()

    def count(self, **more: int) -> None:
        with self._lock:
            for name, number in more.items():
                self.counts[name] += number

    def handle_error(self, *_: Any) -> None:
        """A contender ends in the middle of its requests."""


@contextlib.contextmanager
def serving(root: Path) -> Iterator[str]:
    """Yields the server's URL. The bucket is named `bucket`."""
    with Server(root) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()

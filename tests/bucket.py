"""The storage emulator on loopback, behind a proxy that pages listings and injects faults."""

import contextlib
import http.client
import http.server
import json
import socket
import threading
import urllib.parse

from gcp_storage_emulator.server import create_server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Proxy(http.server.BaseHTTPRequestHandler):
    """`server.fault(method, path)` may answer with a status, "cut" or "corrupt"."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.server.requests.append((self.command, self.path, len(body)))
            fault = self.server.fault(self.command, self.path)
            if isinstance(fault, int):
                status, headers, content = fault, [], b'{"error": {"message": "injected"}}'
            else:
                status, headers, content = self.forward(body)
        self.send_response(status)
        for name, value in headers:
            if name.lower() != "content-length":
                self.send_header(name, value.replace(*map(str, self.server.ports)))
        self.send_header("Content-Length", len(content))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(
                {"cut": content[: len(content) // 2], "corrupt": content[::-1]}.get(fault, content)
            )

    do_POST = do_PUT = do_DELETE = do_GET

    def forward(self, body):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.ports[0])
        ) as emulator:
            emulator.request(self.command, self.path, body, dict(self.headers))
            response = emulator.getresponse()
            content = response.read()
        url = urllib.parse.urlparse(self.path)
        if self.command == "GET" and url.path.endswith("/o") and response.status == 200:
            items = json.loads(content).get("items", [])
            start = int(urllib.parse.parse_qs(url.query).get("pageToken", ["0"])[0])
            more = {"nextPageToken": str(start + 3)} if start + 3 < len(items) else {}
            content = json.dumps({"items": items[start : start + 3], **more}).encode()
        return response.status, response.getheaders(), content


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serve():
    """Yields the proxy's server. The bucket is named `bucket`."""
    port = free_port()
    emulator = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    emulator.start()
    with Server(("127.0.0.1", 0), Proxy) as proxy:
        proxy.ports, proxy.lock = (port, proxy.server_port), threading.Lock()
        proxy.requests, proxy.fault = [], lambda method, path: None
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            emulator.stop()

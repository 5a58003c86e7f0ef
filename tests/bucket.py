"""Real servers of buckets on loopback, behind a proxy that counts, pages and injects faults."""

import contextlib
import http.client
import http.server
import json
import socket
import subprocess
import threading
import urllib.parse

import boto3
from botocore.exceptions import BotoCoreError, ClientError
from gcp_storage_emulator.server import create_server

from tests import support

WEED = support.SERVERS / "bin" / "weed"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-this-server"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Proxy(http.server.BaseHTTPRequestHandler):
    """`server.fault(method, path)` may answer with a status, "cut" or "corrupt".

    `server.downloads` has the path and the length of each part of an object that was asked for.
    Such a request's path ends in "#download" for `fault`.
    """

    def log_message(self, *_):
        pass

    def do_GET(self):
        if "Expect" in self.headers:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            del self.headers["Expect"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_download = "Range" in self.headers
        fault = self.server.fault(self.command, self.path + "#download" * is_download)
        with self.server.lock:
            self.server.requests.append((self.command, self.path, len(body)))
            if isinstance(fault, int):
                status, headers, content = fault, [], b'{"error": {"message": "injected"}}'
            else:
                status, headers, content = self.forward(body)
            self.server.downloads += [(self.path, len(content))] * is_download
        self.send_response(status)
        for name, value in headers:
            if (
                name.lower() not in ("content-length", "transfer-encoding")
                or self.command == "HEAD"
            ):
                self.send_header(name, value.replace(*map(str, self.server.ports)))
        if self.command != "HEAD":
            self.send_header("Content-Length", len(content))
        half = len(content) // 2
        flipped = (
            content[:half] + bytes(x ^ 1 for x in content[half : half + 1]) + content[half + 1 :]
        )
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write({"cut": content[:half], "corrupt": flipped}.get(fault, content))

    do_POST = do_PUT = do_DELETE = do_HEAD = do_PATCH = do_GET

    def forward(self, body):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.ports[0])
        ) as emulator:
            emulator.request(self.command, self.path, body, dict(self.headers))
            response = emulator.getresponse()
            content = response.read()
        url = urllib.parse.urlparse(self.path)
        if self.command == "GET" and url.path.endswith("/o") and response.status == 200:
            items, size = json.loads(content).get("items", []), self.server.page_size
            start = int(urllib.parse.parse_qs(url.query).get("pageToken", ["0"])[0])
            more = {"nextPageToken": str(start + size)} if start + size < len(items) else {}
            content = json.dumps({"items": items[start : start + size], **more}).encode()
        return response.status, response.getheaders(), content


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def downloaded(self, part=""):
        """The bytes that were fetched since the last call, of objects with `part` in their name."""
        downloads, self.downloads = self.downloads, []
        return sum(length for path, length in downloads if part in path)


@contextlib.contextmanager
def proxy_for(port):
    with Server(("127.0.0.1", 0), Proxy) as proxy:
        proxy.ports, proxy.lock, proxy.page_size = (port, proxy.server_port), threading.Lock(), 3
        proxy.requests, proxy.downloads, proxy.fault = [], [], lambda method, path: None
        proxy.address = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@contextlib.contextmanager
def serve():
    """The emulator of Cloud Storage. It yields the proxy, and the bucket is named `bucket`."""
    port = free_port()
    emulator = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    emulator.start()
    try:
        with proxy_for(port) as proxy:
            yield proxy
    finally:
        emulator.stop()


@contextlib.contextmanager
def serve_s3(folder):
    """SeaweedFS, which checks signatures. It yields its port, and has a bucket named `bucket`."""
    key, secret = S3_KEYS.values()
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    # With an empty volume at hand, the first write does not wait 15 s for the server to make one.
    (folder / "bucket_1.dat").write_bytes(b"\3" + bytes(7))
    (folder / "bucket_1.idx").touch()
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    flags += [
        "-s3",
        f"-s3.config={folder}/s3.json",
        f"-dir={folder}",
        "-master.volumeSizeLimitMB=64",
    ]
    flags += ["-volume.max=32", *(f"-{name}={port}" for name, port in ports.items())]
    address = f"http://127.0.0.1:{ports['s3.port']}"
    client = boto3.Session(key, secret, None, "us-east-1").client("s3", endpoint_url=address)

    def is_ready():
        with contextlib.suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket="bucket")

    with (folder / "weed.log").open("w") as log:
        server = subprocess.Popen([WEED, "server", *flags], stdout=log, stderr=log, cwd=folder)
    try:
        support.wait_for(is_ready, server, pause=0.2)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()

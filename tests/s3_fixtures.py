"""An S3 server on loopback, and a proxy in front of it through which tests make things go wrong.

The server is moto, unless PMT_TEST_S3 names another on loopback that knows `KEYS`, such as
http://127.0.0.1:8333. Every test has keys, a region and an endpoint in its environment, since a
client that lacks them asks the cloud's metadata address.
"""

import http.client
import http.server
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import pytest

BUCKET = "pmt-tests"
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key-id", "AWS_SECRET_ACCESS_KEY": "dummy-secret-key"}


def send(endpoint, method, path, body=None, headers=()):
    connection = http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=60)
    try:
        connection.request(method, path, body, dict(headers))
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()
    finally:
        connection.close()


def unused_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


def make_bucket(endpoint):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest("PUT", f"{endpoint}/{BUCKET}")
    S3SigV4Auth(Credentials(*KEYS.values()), "s3", "us-east-1").add_auth(request)
    deadline = time.monotonic() + 60
    while True:
        try:
            assert send(endpoint, "PUT", f"/{BUCKET}", None, request.headers)[0] in (200, 409)
            return endpoint
        except ConnectionRefusedError:
            assert time.monotonic() < deadline, f"no S3 server came up at {endpoint}"
            time.sleep(0.1)


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("obstore")
    if endpoint := os.environ.get("PMT_TEST_S3"):
        assert urlsplit(endpoint).hostname == "127.0.0.1"
        yield make_bucket(endpoint)
        return
    endpoint = unused_endpoint()
    port = str(urlsplit(endpoint).port)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield make_bucket(endpoint)
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """The URL of an empty prefix. The working directory is empty too."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    where = {"AWS_ENDPOINT_URL": s3_server, "AWS_REGION": "us-east-1", "AWS_ALLOW_HTTP": "true"}
    for name, value in {**KEYS, **where, "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


class Proxy(http.server.ThreadingHTTPServer):
    """Calls `intercept(method, path, forward)` for each request, and sends the reply that it gives.

    A reply is (status, headers, body). For None, the connection is dropped. A body is bytes, or
    an iterator of them, each of which is sent as it comes.
    """

    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.endpoint = server, f"http://127.0.0.1:{self.server_port}"
        self.current = threading.local()  # its `body` is that of the request being intercepted
        self.relay()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def relay(self):
        self.intercept = lambda method, path, forward: forward()

    def before(self, wanted, action, times=1):
        """Run an action ahead of the first requests for which `wanted(method, path)` holds."""
        left, idle = [*range(times)], threading.Lock()

        def intercept(method, path, forward):
            if left and wanted(method, path) and idle.acquire(blocking=False):
                left.pop()
                action()  # whose own requests pass
                idle.release()
            return forward()

        self.intercept = intercept
        return left

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill their clients
            super().handle_error(request, address)


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        request = self.server.target, self.command, self.path, body, self.headers
        if len(body) < size:
            return
        self.server.current.body = body
        if reply := self.server.intercept(self.command, self.path, lambda: send(*request)):
            self.send_response_only(reply[0])
            for name, value in reply[1]:
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            for data in [reply[2]] if isinstance(reply[2], bytes) else reply[2]:
                self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    proxy = Proxy(s3_server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    yield proxy
    proxy.close()


def objects(url):
    """Everything under a URL, read without pmt."""
    from obstore.store import from_url

    store = from_url(url)
    return {each["path"]: bytes(store.get(each["path"]).bytes()) for each in store.list().collect()}


def put(url, name, data):
    from obstore.store import from_url

    from_url(url).put(name, data)


def upload(folder, url):
    for path in filter(os.path.isfile, folder.rglob("*")):
        put(url, path.relative_to(folder).as_posix(), path.read_bytes())


def download(url, folder):
    for name, data in objects(url).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def top_names(url):
    return sorted({name.partition("/")[0] for name in objects(url)})

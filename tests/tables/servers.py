"""Servers on the loopback address, which can cut a connection midway."""

import http.server
import os
import re
import threading
from contextlib import contextmanager

from moto.server import create_backend_app
from werkzeug.serving import make_server

SECRET = "s3cr3t-t0ken"


@contextmanager
def _serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextmanager
def web_server(folder):
    """Set `ranges` or `cut_at` on it. `sent` counts the bytes of its bodies."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if not (path := folder / self.path[1:].partition("?")[0]).is_file():
                return self.send_error(404)
            status = path.stat()
            size = status.st_size
            asked = server.ranges and re.fullmatch(
                r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""
            )
            start, end = (int(asked[1]), min(size, int(asked[2]) + 1)) if asked else (0, size)
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(end - start))
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
            self.end_headers()
            return path, start, server.cut_at if start < server.cut_at < end else end

        def do_GET(self):
            if found := self.do_HEAD():
                path, start, end = found
                server.sent += end - start
                with path.open("rb") as file:
                    self.connection.sendfile(file, start, end - start)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.ranges, server.cut_at, server.sent = True, 0, 0
    server.handle_error = lambda *_: None  # a client may hang up once it has the first bytes
    server.url = f"http://127.0.0.1:{server.server_port}"
    with _serving(server):
        yield server


@contextmanager
def s3_server():
    """moto. With `cut_at`, every answer that holds that byte of an object ends there."""
    moto = create_backend_app("s3")

    def application(request, start_response):
        body = b"".join(moto(request, start_response))
        start = int(re.match(r"bytes=(\d+)|", request.get("HTTP_RANGE", ""))[1] or 0)
        if "HTTP_RANGE" in request and start < server.cut_at < start + len(body):
            body = body[: server.cut_at - start]
        return [body]

    server = make_server("127.0.0.1", 0, application, threaded=True)
    server.cut_at, server.url = 0, f"http://127.0.0.1:{server.server_port}"
    with _serving(server):
        yield server


def s3_environment(server):
    """Nothing but `server` is contacted."""
    return {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

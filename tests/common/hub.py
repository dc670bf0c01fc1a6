"""A stand-in for the model hub on the loopback interface."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Hub(HTTPServer):
    """Answers every request with `content`, or with 404 when that is None."""

    def __init__(self, test, content=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.content = content
        self.requests = []  # path and first byte asked for
        self.environment = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}/", "no_proxy": "127.0.0.1"}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        test.addCleanup(self.server_close)
        test.addCleanup(self.shutdown)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        start = int(self.headers.get("Range", "bytes=0-")[len("bytes=") : -1])
        hub.requests.append((self.path, start))
        if hub.content is None or start >= len(hub.content):
            self.send_error(404 if hub.content is None else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(hub.content) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(hub.content) - 1}/{len(hub.content)}")
        self.end_headers()
        self.wfile.write(hub.content[start:])

    def log_message(self, *_):
        pass

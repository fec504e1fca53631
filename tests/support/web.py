"""A web server on loopback that keeps RFC 9110's rules for ranges, and lists what it is asked."""

import contextlib
import http.server
import threading
import zlib


class Handler(http.server.BaseHTTPRequestHandler):
    def parse_request(self):
        is_sound = super().parse_request()
        self.server.requests.append((self.command, self.path, self.headers["Range"]))
        return is_sound

    def answer(self, status, data=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def answer_range(self, data, **headers):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = data[first : last + 1]
        span = f"{first}-{first + len(part) - 1}" if part else "*"
        headers = {"ETag": f'"{zlib.adler32(data)}"', **headers}
        self.answer(
            206 if part else 416, part, {"Content-Range": f"bytes {span}/{len(data)}", **headers}
        )

    def log_message(self, *arguments):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.requests, server.address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

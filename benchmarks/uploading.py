"""A save to S3 on loopback, with a delay added to each request.

The baseline sends the same bytes through an open file of s3fs, one part after another. One server
only counts what it gets, and so leaves the cores to the client as a distant one does. The other is
SeaweedFS, which hashes and stores it on those same cores.
"""

import argparse
import asyncio
import contextlib
import http.server
import multiprocessing
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import fsspec
import torch
from measuring import interleave, row

import portackpt

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.s3 import BUCKET, KEY, SECRET, s3_server

MIB = 1 << 20
URL = f"s3://{BUCKET}/run.h5"
BODIES = {
    "POST": b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>",
    "GET": b"<ListBucketResult></ListBucketResult>",  # a save looks for files that need the old one
}


class Counting(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        size, got, buffer = int(self.headers["Content-Length"] or 0), 0, memoryview(bytearray(MIB))
        while got < size and (count := self.rfile.readinto(buffer[: size - got])):
            got += count
        with self.server.received.get_lock():
            self.server.received.value += got
        body = BODIES.get(self.command, b"")
        self.send_response(404 if self.command == "HEAD" else 200)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_POST = do_GET = do_HEAD = answer

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def counting_server(folder, size):
    """Yields the options of its URLs, and a check of the last save."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Counting) as server:
        server.received = multiprocessing.Value("q")
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()

        def check():
            assert server.received.value > size
            server.received.value = 0

        endpoint = f"http://127.0.0.1:{server.server_port}"
        region = {"region_name": "us-east-1"}
        options = {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, "client_kwargs": region}
        try:
            yield options, check
        finally:
            process.kill()


@contextlib.contextmanager
def seaweedfs(folder, size):
    with tempfile.TemporaryDirectory(dir=folder) as data, s3_server(Path(data).absolute()):
        yield {}, lambda: portackpt.verify(URL)


def compare(tree, storage_options, check, options):
    system = fsspec.filesystem("s3", **storage_options)

    async def delay(**_):
        await asyncio.sleep(options.delay_ms / 1000)

    def through_a_file():
        with system.open(URL, "wb") as file:
            portackpt.save(tree, file)

    assert fsspec.core.url_to_fs(URL, **storage_options)[0] is system  # or only one is delayed
    system.s3.meta.events.register("before-send.s3", delay)
    works = {
        "an s3fs file": through_a_file,
        "the URL": lambda: portackpt.save(tree, URL, storage_options=storage_options),
    }
    return interleave(works, options.rounds, after=lambda *_: check(), needs=tree[0].nbytes * 50)


def main():
    servers = {"counting": counting_server, "seaweedfs": seaweedfs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=servers, help="by default, both if `weed` is there")
    parser.add_argument("--folder", help="for SeaweedFS's data")
    parser.add_argument("--gb", type=float, default=1)
    parser.add_argument("--delay-ms", type=float, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    tree = [torch.rand(int(options.gb * 1e9) // 400) for _ in range(100)]
    present = list(servers) if shutil.which("weed") else ["counting"]
    for server in [options.server] if options.server else present:
        with servers[server](options.folder, tree[0].nbytes * 100) as (storage_options, check):
            samples = compare(tree, storage_options, check, options)
        for name, taken in samples.items():
            row(f"{server}, {name}", f"{taken} ms, {taken.peak / MIB:.0f} MiB")
        old, new = (taken.seconds for taken in samples.values())
        ratios = [a / b for a, b in zip(old, new, strict=True)]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        row(f"{server}, times as fast", f"{statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()

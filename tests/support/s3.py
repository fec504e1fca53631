"""A real S3 server on loopback: seaweedfs, with one dummy identity."""

import contextlib
import json
import random
import socket
import subprocess
import time

import pytest

from support.outside import need_program
from support.processes import TIMEOUT

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret", "checkpoints"

_SERVICES = ("master", "volume", "filer", "s3")
_FLAGS = [
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-master.telemetry=false",
    "-master.volumeSizeLimitMB=256",
    "-volume.max=128",
    "-s3",
    "-s3.config=s3.json",
    "-s3.port.iceberg=0",
]


def _free_ports(count):
    """Below the range that the system hands out, so that no connection takes one meanwhile."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 30_000), 1000):
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("no free ports")


@contextlib.contextmanager
def s3_server(folder):
    """Yields a file system with an empty bucket. The environment points s3:// URLs at it."""
    s3fs = pytest.importorskip("s3fs")
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(options, _free_ports(len(options)), strict=True))
    command = [need_program("weed"), "server", f"-dir={folder}", *_FLAGS]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{option}={port}" for option, port in ports.items()]
    with pytest.MonkeyPatch.context() as patch, open(folder / "log", "wb") as log:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "absent"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "absent"),
            "no_proxy": "127.0.0.1,localhost",
        }.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            _await_port(server, ports["s3.port"], folder / "log")
            s3fs.S3FileSystem.clear_instance_cache()
            system = s3fs.S3FileSystem()
            system.mkdir(BUCKET)
            yield system
        finally:
            server.kill()
            server.wait()
            s3fs.S3FileSystem.clear_instance_cache()


def _await_port(server, port, log):
    deadline = time.monotonic() + TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail(f"seaweedfs did not start:\n{log.read_text()[-3000:]}")

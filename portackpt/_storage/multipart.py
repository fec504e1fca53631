"""An upload to S3 whose parts go in parallel. A file of s3fs sends them one after another."""

from __future__ import annotations

import asyncio
import concurrent.futures
from typing import Any

MOST_PARTS = 10_000
PART_SIZE = 16 << 20
_IN_FLIGHT = 128 << 20


def parts_at_once(part_size: int) -> int:
    return max(2, _IN_FLIGHT // part_size)


class MultipartUpload:
    """Each request is s3fs's own, with its options, retries and errors."""

    def __init__(self, system: Any, path: str) -> None:
        self._system = system
        bucket, key, _ = system.split_path(path)
        self._object = {"Bucket": bucket, "Key": key}
        acl = system.s3_additional_kwargs.get("acl")  # s3fs takes this spelling too
        self._creation = {"ACL": acl} if acl else {}
        self._least_part: int = system.storage_options.get("default_block_size") or PART_SIZE
        self._size: int | None = None
        self._sent = self._held = 0
        self._pieces: list[memoryview] = []
        self._upload: dict[str, Any] = {}
        self._parts: list[concurrent.futures.Future[Any]] = []
        self._running: set[concurrent.futures.Future[Any]] = set()

    def reserve(self, size: int) -> None:
        self._size = size

    @property
    def _part_size(self) -> int:
        if self._size is not None:
            return max(self._least_part, -(-self._size // MOST_PARTS))
        if getattr(self._system, "fixed_upload_size", False):  # as R2 demands
            return int(self._system.default_block_size)
        # Parts that grow with what was sent reach any size that S3 takes.
        return max(self._least_part, self._sent // (MOST_PARTS // 10))

    def write(self, data: bytes) -> int:
        piece = memoryview(data)[: self._part_size - self._held]
        self._pieces.append(piece)
        self._held += len(piece)
        if self._held == self._part_size:
            self._send_part()
        return len(piece)

    def _take_held(self) -> bytes:
        body = b"".join(self._pieces)
        self._pieces, self._held, self._sent = [], 0, self._sent + len(body)
        return body

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._system.call_s3(method, **self._object, **arguments)

    def _send_part(self) -> None:
        self._upload = self._upload or self._call("create_multipart_upload", **self._creation)
        self._wait(min(self._system.max_concurrency, parts_at_once(self._part_size)) - 1)
        request = self._system._call_s3(
            "upload_part",
            **self._object,
            UploadId=self._upload["UploadId"],
            PartNumber=len(self._parts) + 1,
            Body=self._take_held(),
        )
        self._parts.append(asyncio.run_coroutine_threadsafe(request, self._system.loop))
        self._running.add(self._parts[-1])

    def _wait(self, most_running: int) -> None:
        while len(self._running) > most_running:
            done, self._running = concurrent.futures.wait(
                self._running, return_when=concurrent.futures.FIRST_COMPLETED
            )
            for part in done:
                part.result()

    def commit(self) -> None:
        if not self._upload:
            self._call("put_object", Body=self._take_held(), **self._creation)
            return
        if self._held:
            self._send_part()
        self._wait(0)
        wanted = {"ETag", "ChecksumSHA256", f"Checksum{self._upload.get('ChecksumAlgorithm')}"}
        parts = [
            {"PartNumber": number, **{k: v for k, v in part.result().items() if k in wanted}}
            for number, part in enumerate(self._parts, 1)
        ]
        self._call(
            "complete_multipart_upload",
            UploadId=self._upload["UploadId"],
            MultipartUpload={"Parts": parts},
        )

    def discard(self) -> None:
        for part in self._running:
            part.cancel()
        if self._upload:
            self._call("abort_multipart_upload", UploadId=self._upload["UploadId"])

"""Everything that a restore will do, gathered while nothing has changed yet."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from .._format.file import File
from .._format.node import Node
from .._load.decoder import Decoder
from .._load.job import Job
from .._load.survey import Role
from .._load.tensors import TensorLoader
from .._tensors.placement import Placement
from .fills import Fills
from .findings import Findings
from .source import Branch, Source
from .target_trust import TargetTrust

# State that the target's own code has to see is read ahead, as a second copy, up to this size.
SPARE_BYTES = 32 << 20


class Stage(enum.IntEnum):
    """The order of what follows the reading. Random streams are last, since hooks may draw."""

    MODULES = enum.auto()
    VALUES = enum.auto()
    OPTIMIZERS = enum.auto()
    STATEFUL = enum.auto()
    GENERATORS = enum.auto()


class Plan:
    def __init__(
        self, file: File, source: Source, trust: TargetTrust, placement: Placement, *, strict: bool
    ) -> None:
        self.file, self.source, self.placement, self.trust = file, source, placement, trust
        self.findings = Findings(file.name, strict)
        self.fills = Fills(file, self.findings, placement)
        self.consumed: set[Branch] = set()  # accounted for, with all that is under them
        self.entered: set[Branch] = set()
        # Saved objects for which the target has its own; whatever refers to them gets those.
        self.given: dict[Node, Any] = {}
        self.early = self._job()  # read and decoded before anything changes
        self.late = self._job()  # only verified by then, as it may be large
        self.lacking: dict[str, Any] = {}  # by path: tensors and objects that may have another
        self.spare_bytes = SPARE_BYTES
        self.before_reading: list[Callable[[], None]] = []
        self.before_late_reading: list[Callable[[], None]] = []  # tensors are on their devices now
        self.actions: defaultdict[Stage, list[Callable[[], None]]] = defaultdict(list)
        self._early_values: list[Callable[[Decoder], None]] = []
        self._late_values: list[Callable[[Decoder], None]] = []

    def _job(self) -> Job:
        loader = TensorLoader(self.file, self.placement)
        return Job(self.file, self.trust, loader, given=self.given)

    def lacks(self, obj: Any, path: str, above: Branch) -> None:
        """The file has nothing for `obj` at `path`. It may yet be restored through a tie."""
        if above.is_whole:
            self.findings.missing(path, above)
            self.lacking[path] = obj

    def read_now(self, node: Node, path: str, record: Node | None = None) -> Any:
        """A value that matching itself needs, with its tensors on the CPU."""
        job = Job(self.file, self.trust, TensorLoader(self.file, Placement("cpu")))
        return job.load(node, path, record)

    def decoded(self, job: Job, decode: Callable[[Decoder], Any]) -> Callable[[], Any]:
        """Gives the value once `job` has run. The nodes must have been added to its survey."""
        result: list[Any] = []
        values = self._early_values if job is self.early else self._late_values
        values.append(lambda decoder: result.append(decode(decoder)))
        return lambda: result[0]

    def value(
        self, job: Job, node: Node, path: str, record: Node | None = None, role: Role = Role.FREE
    ) -> Callable[[], Any]:
        job.survey.add(node, path, record, role)
        return self.decoded(job, lambda decoder: decoder.decode(node, path, record))

    def put_on(self, job: Job, nodes: set[Node], device: torch.device) -> None:
        job.loader.devices.update(dict.fromkeys(nodes, device))

    def run(self, job: Job) -> None:
        values = self._early_values if job is self.early else self._late_values
        if values:
            decoder = job.run()
            for decode in values:
                decode(decoder)

    def check(self) -> None:
        """Raises if something cannot or may not be made, naming all that is not trusted."""
        self.fills.check()
        self.late.survey.finish()
        self.early.survey.names.update(self.late.survey.names)
        self.early.check()

    def large_datasets(self) -> set[Node]:
        """Those that are read only after the target has begun to change."""
        return {*self.fills.nodes(), *self.late.datasets()}

"""The rows of wide.py that run other programs: the command, C++ and Julia."""

import compileall
import contextlib
import os
import subprocess
import sys
from functools import cached_property, partial
from pathlib import Path

import portackpt

HERE = Path(__file__).resolve().parent
STATISTICS = """
import sys, h5py, numpy as np
for name, dataset in h5py.File(sys.argv[1]).items():
    a = dataset[()].astype(float)
    print(name, a.min(), a.max(), a.mean(), np.linalg.norm(a), np.isfinite(a).sum())
"""


def run(*command, status=0):
    done = subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    if done.returncode != status:
        raise subprocess.CalledProcessError(done.returncode, command)


class Programs(contextlib.ExitStack):
    """Starts wide.cpp and wide.jl on first use. Each does a job, and then prints a line."""

    def __init__(self, build):
        super().__init__()
        self._build = build

    @cached_property
    def command(self):
        compileall.compile_dir(Path(portackpt.__file__).parent, quiet=1)  # as pip does
        return sys.executable, "-m", "portackpt"

    @cached_property
    def _library(self):
        run("cmake", "-S", HERE.parent, "-B", self._build)
        run("cmake", "--build", self._build)
        return self._build

    @cached_property
    def cpp(self):
        program, headers = self._library / "wide", HERE.parent / "csrc/include"
        sources = HERE / "wide.cpp", self._library / "libportackpt.a"
        flags = "-std=c++17", "-O2", "-pthread", f"-I{headers}"
        run(os.environ.get("CXX", "c++"), *flags, *sources, "-o", program)
        return self._started(program)

    @cached_property
    def julia(self):
        project, library = f"--project={HERE.parent / 'julia'}", self._library / "libportackpt_c"
        command = "julia", "--startup-file=no", project, HERE / "wide.jl"
        return self._started(*command, PORTACKPT_LIBRARY=library)

    def _started(self, *command, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = self.enter_context(subprocess.Popen(command, env=os.environ | variables, **pipes))

        def ask(job, argument):
            print(job, argument, sep="\n", file=process.stdin, flush=True)
            if not process.stdout.readline():
                raise RuntimeError(f"{command[0]} failed at {job}")

        return ask


def commands(arguments, alternative, status=0):
    def prepare(case):
        ours = partial(run, *case.programs.command, *arguments(case), status=status)
        return ours, partial(run, *alternative(case), status=status)

    return prepare


def jobs(language, job):
    """The program first takes the tensors, and saves them in both ways."""

    def prepare(case):
        ask, stem = getattr(case.programs, language), case.flat_h5.with_suffix("")
        ask("prepare", stem)
        return partial(ask, job, stem), partial(ask, f"plain {job}", stem)

    return prepare


ROWS = {
    "command-inspect": (
        "`h5ls -r`",
        commands(lambda c: ["inspect", c.run_h5], lambda c: ["h5ls", "-r", c.run_h5]),
    ),
    "command-json": (
        "`h5dump -H`",
        commands(lambda c: ["inspect", "--json", c.run_h5], lambda c: ["h5dump", "-H", c.run_h5]),
    ),
    "command-stats": (
        "A script with h5py",
        commands(
            lambda c: ["inspect", "--stats", c.flat_h5],
            lambda c: [sys.executable, "-c", STATISTICS, c.plain_h5],
        ),
    ),
    "command-verify": (
        "`md5sum`",
        commands(lambda c: ["verify", c.run_h5], lambda c: ["md5sum", c.run_h5]),
    ),
    "command-diff": (
        "`h5diff`",
        commands(
            lambda c: ["diff", c.flat_h5, c.changed_h5],
            lambda c: ["h5diff", c.flat_h5, c.changed_h5],
            status=1,
        ),
    ),
    "command-convert": (
        "`h5repack`",
        commands(
            lambda c: ["convert", c.run_h5, c.out / "a.h5"],
            lambda c: ["h5repack", c.run_h5, c.out / "b.h5"],
        ),
    ),
    "cpp-save": ("`fwrite`, `fsync`", jobs("cpp", "save")),
    "cpp-load": ("`fread`", jobs("cpp", "load")),
    "cpp-open": ("`fread` of an index and a tensor", jobs("cpp", "open")),
    "julia-save": ("`serialize`, `fsync`", jobs("julia", "save")),
    "julia-load": ("`deserialize`", jobs("julia", "load")),
    "julia-open": ("`deserialize`", jobs("julia", "open")),
}

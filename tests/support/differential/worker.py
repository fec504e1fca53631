"""Judges cases in a child process, so that a crash or a hang is only one more failure."""

import contextlib
import multiprocessing

from support.thresholds import at_zero

from .judge import verdict

PATIENCE_SECONDS = 60


def _serve(connection, parents_end):
    parents_end.close()
    with contextlib.suppress(EOFError):
        while True:
            case, zero = connection.recv()
            with at_zero() if zero else contextlib.nullcontext():
                connection.send(verdict(case))


class Worker:
    def __init__(self):
        self.process = None

    def _start(self):
        context = multiprocessing.get_context("fork")
        self.connection, other = context.Pipe()
        self.process = context.Process(target=_serve, args=(other, self.connection), daemon=True)
        self.process.start()
        other.close()

    def _stop(self):
        process, self.process = self.process, None
        process.kill()
        process.join()
        self.connection.close()
        return process.exitcode

    def verdict(self, case, zero):
        if self.process is None:
            self._start()
        self.connection.send((case, zero))
        if not self.connection.poll(PATIENCE_SECONDS):
            self._stop()
            return "hang", f"no result in {PATIENCE_SECONDS} s"
        try:
            failure = self.connection.recv()
        except EOFError:
            return "crash", f"exit code {self._stop()}"
        if failure:
            self._stop()  # the fault may have damaged memory or a class that later cases use
        return failure

    def shrink(self, case, zero, failure):
        """Drops each feature without which the case still fails in the same way."""
        for feature in case.features:
            smaller = case.without(feature)
            found = self.verdict(smaller, zero)
            if found and found[0] == failure[0]:
                case, failure = smaller, found
        return case, failure

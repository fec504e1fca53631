"""The processes that make one call together, and how they come to one decision or one error.

There is one kind of round: each rank sends a message to rank 0, which answers each. A rank that
has failed sends its error in place of its next message, whichever round that is, and then the
answer to all is that error. So no rank is left waiting, and none goes on alone.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar, cast

from .._errors import Error, naming

T = TypeVar("T")
A = TypeVar("A")


class Channel(Protocol):
    """Carries bytes between ranks. It raises a RuntimeError if one is gone or is too late."""

    def send(self, messages: Mapping[int, bytes]) -> None: ...

    def receive(self, senders: Sequence[int]) -> list[bytes]: ...

    def close(self) -> None:
        """The next message goes through new connections."""


class Ranks:
    """Without arguments it is one process, for which each round is a plain call."""

    def __init__(self, rank: int = 0, count: int = 1, channel: Channel | None = None) -> None:
        self.rank, self.count, self._channel = rank, count, channel
        self.background = self  # the same ranks, for the threads of background saves
        self.last_plan: Any = None  # what one save keeps for the next
        self._shared: int | None = None  # the id of an error that all ranks are raising now
        self._call = ""

    @contextlib.contextmanager
    def call(self, name: str, file: str = "") -> Iterator[None]:
        """Spans the rounds of one call. It ends well on all ranks, or all raise the same error."""
        named = naming(file) if file else contextlib.nullcontext()
        with named, self._together(name), named:  # before an error is sent, and after
            yield

    @contextlib.contextmanager
    def _together(self, name: str) -> Iterator[None]:
        if self._channel is None:
            yield
            return
        outer, self._call = self._call, name
        try:
            yield
            self.vote()
        except Exception as error:
            self.last_plan = None  # the ranks may not all have got as far
            if id(error) != self._shared:
                self._round(None, _nothing, error)
            self._shared = id(error)
            raise
        except BaseException:  # such as Ctrl-C; the others then need not wait for their timeout
            self.last_plan = None
            self._channel.close()
            raise
        finally:
            self._call, self._shared = outer, self._shared if outer else None

    def exchange(self, message: T, decide: Callable[[list[T]], Sequence[A]]) -> A:
        """Rank 0 calls `decide` with each rank's message, and it returns each rank's answer."""
        if self._channel is None:
            return decide([message])[0]
        answer: A = self._round(message, decide)
        return answer

    def agree(self, message: T, decide: Callable[[list[T]], A]) -> A:
        """Like `exchange`, with one answer for all."""
        return self.exchange(message, lambda messages: [decide(messages)] * self.count)

    def vote(self) -> None:
        """Returns once every rank has got this far without an error."""
        self.exchange(None, _nothing)

    def _round(self, message: Any, decide: Any, own: Exception | None = None) -> Any:
        """It returns instead of raising a copy of `own`, which has the better traceback."""
        self._shared = None
        try:
            failure, answer = self._transfer((self._call, own and _portable(own), message), decide)
        except RuntimeError as error:
            cast(Channel, self._channel).close()
            failure, answer = Error(_LOST, _ALL_RANKS), None
            failure.__cause__ = error.with_traceback(None)
        try:
            if failure is None or (own and (type(own), str(own)) == (type(failure), str(failure))):
                return answer
            self._shared = id(failure)
            raise failure from own or failure.__cause__
        finally:
            del failure, own  # their tracebacks hold this frame, and the caller's tensors

    def _transfer(self, sent: Any, decide: Any) -> tuple[Exception | None, Any]:
        channel: Any = self._channel
        if self.rank:
            channel.send({0: pickle.dumps(sent)})
            return pickle.loads(channel.receive([0])[0])  # type: ignore[no-any-return]
        others = range(1, self.count)
        answers = _answers([sent, *map(pickle.loads, channel.receive(others))], decide)
        distinct = {id(each): each for each in answers[1:]}
        pickled = {key: pickle.dumps(each) for key, each in distinct.items()}
        channel.send({rank: pickled[id(answers[rank])] for rank in others})
        return answers[0]  # type: ignore[no-any-return]


_LOST = "a rank has died, or did not make this call within the group's timeout"
_ALL_RANKS = "have every rank make the same calls, or pass collective=False to make one alone"


def first_ranks(messages: Iterable[T]) -> dict[T, int]:
    """Each distinct message, and the first rank that sent it."""
    found: dict[T, int] = {}
    for rank, message in enumerate(messages):
        found.setdefault(message, rank)
    return found


def _nothing(messages: list[Any]) -> list[None]:
    return [None] * len(messages)


def _answers(received: list[Any], decide: Callable[[list[Any]], Sequence[Any]]) -> list[Any]:
    """An error or an answer for each rank. Equal ones are one object, and are pickled once."""
    calls, errors, messages = zip(*received, strict=True)
    failure = next(filter(None, errors), None)
    if isinstance(failure, Error) and len(set(map(str, errors))) > 1:
        failure.problem = f"on rank {errors.index(failure)}, {failure.problem}"
    elif failure is None and len(set(calls)) > 1:
        other = next(rank for rank, call in enumerate(calls) if call != calls[0])
        failure = Error(f"rank 0 calls {calls[0]}, but rank {other} {calls[other]}", _ALL_RANKS)
    elif failure is None:
        try:
            answers = decide(list(messages))
            wrapped = {id(answer): (None, answer) for answer in answers}
            return [wrapped[id(answer)] for answer in answers]
        except Exception as error:
            failure = _portable(error)
            failure.__cause__ = error
    return [(failure, None)] * len(received)


def _portable(error: Exception) -> Exception:
    """A copy that another process can be sent."""
    with contextlib.suppress(Exception):  # its class may be local, or need other arguments
        copy: Exception = pickle.loads(pickle.dumps(error))
        if str(copy) == str(error):
            return copy
    return Error(f"{type(error).__name__}: {error}", code=getattr(error, "code", ""))


ALONE = Ranks()

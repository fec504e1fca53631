"""What is done with each file, and what counts as a finding."""

import contextlib
import functools
import gc
import linecache
import sys
import tempfile
import traceback
import types

import numpy as np
import torch

import portackpt
from portackpt._backends.torch import torch_private
from portackpt._engine.trust import DEFAULT
from portackpt._file import strides

from .samples import TRUSTED

_EFFECTS = ("exec", "compile", "open", "os.", "subprocess.", "socket.", "shutil.", "ctypes.dl")
# These import parts of themselves on first use.
_OWN_PACKAGES = ("torch", "numpy", "ml_dtypes", "tzdata", "encodings", "zlib_ng", "portackpt")


class Finding(BaseException):
    """No Exception, so that the code under test cannot turn it into one of its own errors."""


class TooSlow(Finding):
    pass


class Watch:
    """Stops imports, programs and files. An audit hook stays for the life of the process."""

    folder = None  # the one that may be listed

    def __init__(self, packages=()):
        self.is_on, self._packages = False, (*_OWN_PACKAGES, *packages)
        torch_private.openmp_setters()  # it looks into torch's own library once, whatever the file
        sys.addaudithook(self._hook)
        # JAX reads the source of the stack's frames for any error, also one that we catch.
        read = linecache.updatecache
        linecache.updatecache = lambda *arguments: [] if self.is_on else read(*arguments)

    def _hook(self, event, args):
        if not self.is_on or not (event == "import" or event.startswith(_EFFECTS)):
            return
        if event == "import" and args[0].partition(".")[0] in self._packages:
            return
        if event == "os.listdir" and args[0] == str(self.folder):
            return
        if event == "open" and "zoneinfo" in str(args[0]):
            return
        frame = sys._getframe(1)
        if event == "compile" and frame.f_back.f_code.co_name == "literal_eval":
            return  # NumPy parses an array's header, and runs none of it
        if any(each.f_globals is vars(tempfile) for each, _ in traceback.walk_stack(frame)):
            return  # a gzip file is inflated to a file without a name
        while frame and "importlib._bootstrap" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame is None:  # otherwise this is part of an import that was let through
            raise Finding(f"the file caused {event}{args[:1]}")


def _reachable(result, check):
    """`check` examines a library's object, and returns whether to leave its insides alone."""
    seen, pending = {}, [result]
    while pending:
        obj = pending.pop()
        if id(obj) not in seen:
            seen[id(obj)] = obj
            if check(obj):
                continue
            yield obj
            if type(obj) is dict and "__wrapped__" in obj:  # it also has the hook's annotations
                pending += (each for name, each in obj.items() if not name.startswith("__annotat"))
            elif not isinstance(obj, (type, types.FunctionType, types.BuiltinFunctionType)):
                pending += (each for each in gc.get_referents(obj) if each is not type(obj))


def _check_tensor(tensor):
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = torch.Tensor.detach(tensor)
    if tensor.layout != torch.strided:
        _check_sparse(tensor)
    elif tensor.numel():
        end = tensor.storage_offset() + strides.span(tensor.shape, tensor.stride())
        in_a_byte = {torch.quint4x2: 2, torch.quint2x4: 4}.get(tensor.dtype, 1)
        if end * tensor.element_size() > in_a_byte * tensor.untyped_storage().nbytes():
            raise Finding("a tensor reaches outside its memory")


def _check_sparse(tensor):
    if tensor.layout == torch.sparse_coo:
        bounded = list(zip(tensor._indices(), tensor.shape, strict=False))
    else:
        by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        starts = tensor.crow_indices() if by_rows else tensor.ccol_indices()
        plain = tensor.col_indices() if by_rows else tensor.row_indices()
        bounded = [(starts, plain.shape[-1] + 1), (plain, tensor.shape[plain.dim() - 1 + by_rows])]
    if any(each.numel() and not 0 <= each.min() <= each.max() < end for each, end in bounded):
        raise Finding("a sparse tensor has an index outside its shape")


def _check_result(result, trusted, check):
    for obj in _reachable(result, check):
        if issubclass(type(obj), torch.Tensor):
            _check_tensor(obj)
        elif type(obj) is np.ndarray and obj.dtype.hasobject and obj.size < 1000:
            obj.tolist()  # crashes if bytes of the file became pointers
        elif type(obj) in (type, types.FunctionType, types.BuiltinFunctionType):
            is_ours = "<locals>" in obj.__qualname__ or obj in trusted
            if not (is_ours or DEFAULT.name_of(obj)):
                raise Finding(f"the result holds {obj!r}")


def _use(result, watch, check):
    """The first forward and step may fail or take long, as the file chose their sizes."""
    found = list(_reachable(result, check))
    watch.is_on = True
    with contextlib.suppress(TooSlow):
        for obj in found:
            with contextlib.suppress(Exception):
                if isinstance(obj, torch.nn.Module):
                    obj(torch.ones(2, 2)).sum().backward()
                elif isinstance(obj, (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)):
                    obj.step()
    watch.is_on = False


def _inspect(file, random, attempt):
    checkpoint = attempt(functools.partial(portackpt.open, file), checked=False)
    if checkpoint is None:
        return
    with checkpoint:
        paths = checkpoint.paths()
        attempt(lambda: checkpoint.metadata)
        attempt(checkpoint.stats, checked=False)
        for path in ["", *random.sample(paths, min(4, len(paths)))]:
            path = random.choice([path, path, path.rpartition("/")[0]])
            info = attempt(functools.partial(checkpoint.info, path), checked=False)
            index = slice(None, None, -2) if info and info.shape else ...
            attempt(functools.partial(checkpoint.tensor, path, index))
            attempt(functools.partial(checkpoint.numpy, path, index))
            if path:
                attempt(functools.partial(checkpoint.load, path))


def _ran_out_of_memory(error):
    while error is not None:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            return True
        error = error.__cause__
    return False


def exercise(file, make_target, random, watch, check):
    """Raises whatever is not a success or a clean refusal. Returns the number of successes."""
    successes = 0

    def attempt(call, *, checked=True):
        nonlocal successes
        watch.is_on = True
        try:
            result = call()
        except portackpt.Error as error:
            if _ran_out_of_memory(error):
                raise
            return None
        finally:
            watch.is_on = False
        successes += 1
        if checked:
            _check_result(result, TRUSTED, check)
        return result

    load = functools.partial(portackpt.load, file)
    options = [{}, {"dtype": torch.float16}, {"mmap": True}, {"device": "meta"}, {"select": "*/*"}]
    loaded = attempt(functools.partial(load, trusted=TRUSTED))
    attempt(functools.partial(load, rebuild=False, **random.choice(options)))
    attempt(functools.partial(load, **random.choice(options)))
    _inspect(file, random, attempt)
    restore = functools.partial(portackpt.restore, make_target(), file, trusted=TRUSTED)
    attempt(functools.partial(restore, strict=random.random() < 0.3), checked=False)
    _use(loaded, watch, check)
    return successes


def describe(error):
    """The same for each case that fails in the same place."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "/portackpt/" in frame.filename] or frames
    source = ours[-1].filename.rpartition("/portackpt/")[2]
    return f"{type(error).__name__} at {source}:{ours[-1].name}"

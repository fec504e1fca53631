"""Running code in a process that has never seen the test's objects."""

import gc
import importlib.util
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from contextlib import nullcontext

import pytest
from torch.utils import backend_registration

TIMEOUT = 300

# Children are forked from a server that has imported these and done nothing else, which saves
# each of them several seconds. Optimizers import torch._dynamo.
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = "pytest h5py torch torch._dynamo torch.distributed.checkpoint torch.distributed.fsdp"
_CONTEXT.set_forkserver_preload(_PRELOADED.split())


def in_fresh_process(function, *args, **kwargs):
    """The result of a test module's top-level function. Arguments and result are pickled."""
    return _call(function, args, kwargs, first=None)


def with_simulated_device(function, *args, **kwargs):
    """Like `in_fresh_process`, in a process where the device "sim:0" exists."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot simulate a device")
    return _call(function, args, kwargs, first="simdevice")


def run_python(*arguments, env=None, check=True):
    """Start a new interpreter, as in run_python("-c", code). `env` adds to the environment."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert not (check and done.returncode), f"{done.stdout}\n{done.stderr}"
    return done


def _call(function, args, kwargs, first):
    home = function.__module__, function.__globals__["__file__"]
    # Pickled here, since multiprocessing would move tensors to shared memory.
    call = pickle.dumps((function.__name__, args, kwargs))
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    child = _CONTEXT.Process(target=_serve, args=(sender, dict(os.environ), first, home, call))
    child.start()
    sender.close()
    try:
        if not receiver.poll(TIMEOUT):
            pytest.fail(f"{function.__name__} did not finish")
        outcome, value = pickle.loads(receiver.recv_bytes())
    except EOFError:
        child.join()
        outcome, value = "failed", f"the process died with the status {child.exitcode}"
    finally:
        child.kill()
        child.join()
        receiver.close()
    if outcome == "skipped":
        pytest.skip(value)
    if outcome == "failed":
        pytest.fail(f"in a fresh process:\n{value}", pytrace=False)
    return value


def _serve(sender, environment, first, home, call):
    try:
        gc.freeze()  # a collection would copy each page of the server's objects
        os.environ.clear()
        os.environ.update(environment)
        if first:
            importlib.import_module(first)
        import portackpt
        from support import thresholds

        warnings.simplefilter("error", portackpt.PortackptWarning)
        module = _import_file(*home)
        name, args, kwargs = pickle.loads(call)
        with thresholds.at_zero() if thresholds.VARIABLE in os.environ else nullcontext():
            reply = pickle.dumps(("passed", getattr(module, name)(*args, **kwargs)))
    except pytest.skip.Exception as skip:
        reply = pickle.dumps(("skipped", str(skip)))
    except BaseException:
        reply = pickle.dumps(("failed", traceback.format_exc()))
    sys.stdout.flush()
    sender.send_bytes(reply)


def _import_file(name, path):
    """Under the name that pytest gave it, by which pickles and checkpoints know its classes."""
    if name not in sys.modules:
        parts = name.split(".")
        for parent in (".".join(parts[:count]) for count in range(1, len(parts))):
            sys.modules.setdefault(parent, type(sys)(parent))
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]

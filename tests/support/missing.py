"""A pytest plugin for `make gpu-check`: what needs a package that is not installed is skipped.

Other runs go without it, since there a missing package is a failure.
"""

import importlib.util
import re

import pytest

_OPTIONAL = ("hypothesis", "ml_dtypes", "safetensors", "zlib_ng")  # each has compiled code


def _skip_if_missing(report, path):
    """By the text, since the error may have come from another process."""
    names = re.findall(r"No module named '(\w+)", report.longreprtext) if report.failed else ()
    for name in names:
        if name in _OPTIONAL and importlib.util.find_spec(name) is None:
            reason = f"{report.nodeid.rpartition('::')[2]} needs {name}"
            report.outcome, report.longrepr = "skipped", (str(path), 1, reason)


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    _skip_if_missing((yield).get_result(), collector.path)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    _skip_if_missing((yield).get_result(), item.path)

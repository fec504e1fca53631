"""PYTHONPATH=tests python -m support.fuzzing --minutes 20"""

import argparse
import collections
import multiprocessing
import sys
import tempfile

from . import libraries
from .campaign import Campaign
from .dcp_folders import FolderCampaign
from .formats import FormatCampaign

parser = argparse.ArgumentParser(description="Fuzz load, open and restore.")
parser.add_argument("--minutes", type=float, default=1, help="of CPU time")
parser.add_argument("--first", type=int, default=0, help="the number of the first case")
parser.add_argument("--cases", type=int, default=10**9, help="1 replays the first alone")
parser.add_argument(
    "--samples",
    nargs="+",
    choices=["own", "formats", "dcp", *libraries.installed()],
    default=["own", "formats", "dcp", *libraries.installed()],
    help="whose samples to edit; they share the time, and each numbers its cases from the first",
)
options = parser.parse_args()


def fuzz(name):
    with tempfile.TemporaryDirectory() as folder:
        make = {"formats": FormatCampaign, "dcp": FolderCampaign}.get(name, Campaign)
        campaign = make(folder, [name] if name in libraries.installed() else ())
        kinds = collections.Counter()
        numbers = range(options.first, options.first + options.cases)
        seconds = 60 * options.minutes / len(options.samples)
        for kind, number, details in campaign.findings(numbers, seconds):
            kinds[kind] += 1
            if kinds[kind] <= 2 or not details:
                print(f"{name}, case {number}: {kind}\n{details}", flush=True)
        print(name, campaign.totals, dict(kinds) or "no findings", flush=True)
    sys.exit(bool(kinds))


# A campaign takes over its process.
failed = False
for name in options.samples:
    process = multiprocessing.get_context("fork").Process(target=fuzz, args=[name])
    process.start()
    process.join()
    failed |= process.exitcode != 0
sys.exit(failed)

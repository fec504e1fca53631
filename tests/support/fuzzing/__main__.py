"""PYTHONPATH=tests python -m support.fuzzing --minutes 20"""

import argparse
import collections
import sys
import tempfile

from .campaign import Campaign

parser = argparse.ArgumentParser(description="Fuzz load, open and restore.")
parser.add_argument("--minutes", type=float, default=1, help="of CPU time")
parser.add_argument("--first", type=int, default=0, help="the number of the first case")
parser.add_argument("--cases", type=int, default=10**9, help="1 replays the first alone")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    campaign, kinds = Campaign(folder), collections.Counter()
    numbers = range(options.first, options.first + options.cases)
    for kind, number, details in campaign.findings(numbers, 60 * options.minutes):
        kinds[kind] += 1
        if kinds[kind] <= 2 or not details:
            print(f"case {number}: {kind}\n{details}", flush=True)
    print(campaign.totals, dict(kinds) or "no findings")
sys.exit(bool(kinds))

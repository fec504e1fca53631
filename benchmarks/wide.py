"""Each public call beside what one would use instead, and how it grows with its input.

A cell has our milliseconds and their ratio to the alternative's, so less is better. Then it has the
same ratio at ten times the size, and our time there over our time here: linear work gives 10.
"""

import argparse
import gc
import tempfile
from pathlib import Path

import wide_calls
import wide_programs
from measuring import interleave
from wide_inputs import INPUTS, Case

ROWS = wide_calls.ROWS | wide_programs.ROWS


def cells(prepare, cases, rounds):
    works = {(case, side): work for case in cases for side, work in enumerate(prepare(case))}
    for work in works.values():  # imports, and Julia's compiler
        work()
    gc.collect()
    gc.freeze()  # or each collection would go through all the inputs
    needs = 2 * cases[-1].nbytes
    samples = interleave(works, rounds, before=lambda key: key[0].tidy(), needs=needs)
    ours, theirs, ours_later, theirs_later = (each.median for each in samples.values())
    ratios = ours / theirs, ours_later / theirs_later
    return [f"{1000 * ours:.1f}", *(f"{r:.2f}" for r in ratios), f"{ours_later / ours:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="it needs 2 GB, and keeps the C++ library")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {', '.join(unknown)}")
    with (
        tempfile.TemporaryDirectory(dir=options.folder, prefix="bench-") as folder,
        wide_programs.Programs(Path(options.folder).resolve() / "wide-library") as programs,
    ):
        inputs = {
            name: [Case(make, n, Path(folder).resolve() / f"{name}{n}", programs) for n in sizes]
            for name, (make, *sizes) in INPUTS.items()
        }
        for name, (case, larger) in inputs.items():
            print(f"{name}: {case}; ten times that: {larger}.")
        header = [each for name in inputs for each in (f"{name}, ms", "Ratio", "At 10x", "Growth")]
        print(f"\n| Call | Beside | {' | '.join(header)} |\n{'|---' * (2 + len(header))}|")
        for name in options.rows or ROWS:
            beside, prepare = ROWS[name]
            found = [c for cases in inputs.values() for c in cells(prepare, cases, options.rounds)]
            print(f"| {name} | {beside} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()

import argparse
import collections
import fnmatch
import sys
import textwrap

from support.sweep.judge import COUNTED, all_cases, judge


def main():
    parser = argparse.ArgumentParser(prog="python -m support.sweep")
    parser.add_argument("names", nargs="*", default=["*"], help='names, or globs such as "timm/*"')
    patterns = parser.parse_args().names
    families = {pattern.partition("/")[0] for pattern in patterns}
    cases = all_cases(lambda family: any(fnmatch.fnmatch(family, each) for each in families))
    names = [name for name in cases if any(fnmatch.fnmatch(name, each) for each in patterns)]
    if not names:
        parser.error("no case has such a name")
    counts = collections.defaultdict(collections.Counter)
    for name in names:
        verdict, detail = judge(cases[name])
        print(f"{verdict:16} {name}", flush=True)
        if detail:
            print(textwrap.indent(detail, "    "), flush=True)
        for group in (name.partition("/")[0], "all"):
            counts[group][verdict] += 1
    for group in sorted(counts, key=lambda group: group == "all"):
        found = counts[group]
        apart = ", ".join(
            f"{n} {verdict}" for verdict, n in found.items() if verdict not in COUNTED
        )
        counted = ", ".join(f"{found[verdict]} {verdict}" for verdict in COUNTED)
        print(f"{group}: {counted}" + (f" (not counted: {apart})" if apart else ""))
    return bool(counts["all"]["wrong"])


sys.exit(main())

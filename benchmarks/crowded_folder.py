"""What a plain save costs in a crowded folder, against another checkout of portackpt.

python benchmarks/crowded_folder.py OTHER_CHECKOUT [FILES]

The two take turns, each in new processes, and the medians are compared.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, SAVES = 9, 200


def measure(folder, case, fsync):
    """Seconds on the clock and of CPU: of a process's first save there, and the mean of all."""
    import numpy as np

    import portackpt

    tree = {"weight": np.ones(4096), "step": 1}
    for _ in range(2):  # so that the imports are done
        portackpt.save(tree, Path(folder).with_name("warm-up.h5"))
    names = [
        f"{folder}/{'new-' * (case == 'new')}{n % 100 if case != 'new' else n}.h5"
        for n in range(SAVES)
    ]
    times = [(time.perf_counter(), time.process_time())]
    for name in names:
        portackpt.save(tree, name, fsync=fsync == "True")
        times.append((time.perf_counter(), time.process_time()))
    for name in names if case == "new" else ():
        os.remove(name)
    spans = [(times[1][k] - times[0][k], (times[-1][k] - times[0][k]) / SAVES) for k in (0, 1)]
    print(json.dumps([seconds for pair in spans for seconds in pair]))


def main(other, files=10_000):
    import numpy as np

    import portackpt

    checkouts = [str(Path(__file__).resolve().parents[1]), os.path.abspath(other)]
    with tempfile.TemporaryDirectory() as top:
        (folder := Path(top, "crowded")).mkdir()
        portackpt.save({"weight": np.zeros(4096)}, folder / "0.h5")
        for number in range(1, int(files)):
            shutil.copy(folder / "0.h5", folder / f"{number}.h5")
        print("ms here / ms there: first save, mean save; then the same in CPU time")
        for case, fsync in ((c, s) for c in ("new", "existing") for s in (True, False)):
            runs = {checkout: [] for checkout in checkouts}
            for checkout in checkouts * ROUNDS:
                command = [sys.executable, __file__, "--measure", folder, case, str(fsync)]
                output = subprocess.check_output(
                    command, env={**os.environ, "PYTHONPATH": checkout}
                )
                runs[checkout].append(json.loads(output))
            here, there = (map(statistics.median, zip(*runs[c], strict=True)) for c in checkouts)
            cells = [
                f"{1e3 * a:.2f}/{1e3 * b:.2f} = {a / b:.2f}"
                for a, b in zip(here, there, strict=True)
            ]
            print(f"{case:8} {fsync=!s:5}", *cells, sep="   ")


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1] == "--measure" else main(*sys.argv[1:])

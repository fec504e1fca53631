import pandas as pd
from spec.vector_libraries import tables
from torch import nn

from .checks import Finding

IMPORTS = ["pyarrow", "dateutil"]
TEXTS = ["category", "period", "interval", "nullable", "object", "str", "string", "pyarrow", "NA"]
TEXTS += ["datetime64[s]", "timedelta64[ns]", "datetime64[ns, dateutil//etc/passwd]", "Sparse[int]"]
TEXTS += ["dateutil//etc/passwd", "999999999999B", "0h", "-1bh", "99999999C", "both"]


def frame():
    return tables()["frame"]


def indexes():
    return {name: each for name, each in tables().items() if name != "frame"}


def in_a_module():
    layer = nn.Linear(1, 1)
    layer.history = pd.DataFrame({"loss": [0.5, 0.25], "split": ["a", None]})
    return layer


def check(obj):
    if isinstance(obj, pd.DataFrame) and any(len(x.array) != len(obj) for _, x in obj.items()):
        raise Finding("a column is not as long as its frame")
    return type(obj).__module__.partition(".")[0] == "pandas"


SAMPLES = [frame, indexes, in_a_module]

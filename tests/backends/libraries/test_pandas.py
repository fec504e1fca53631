import datetime as dt
import decimal

import h5py
import numpy as np
import pytest
import torch
from spec.make_vectors import VECTORS
from support import forging
from support.processes import in_fresh_process, run_python

import portackpt
from spec import vector_libraries

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def pd():
    return pytest.importorskip("pandas")


def assert_equal(found, expected):
    import pandas as pd

    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_equal(list(found.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(found, expected, exact=True)
    elif isinstance(expected, (pd.DataFrame, pd.Series)):
        check = getattr(pd.testing, f"assert_{'frame' if expected.ndim == 2 else 'series'}_equal")
        check(found, expected, check_exact=True, check_index_type=True)
        assert found.attrs == expected.attrs
    else:
        assert repr(found) == repr(expected)


def columns(rows):
    import pandas as pd

    numbers, times = np.arange(rows), pd.date_range("2021-10-31", periods=rows, freq="h")
    gaps = [None if n % 3 == 1 else n for n in range(rows)]
    words = [None if n is None else ["", "größe", "b"][n % 4 % 3] for n in gaps]
    cells = [1, "a", None, pd.NA, pd.NaT, (1, 2), [3], {"a": 1}, decimal.Decimal(1), dt.date.min]
    cells += [pd.Timestamp(1, tz="Asia/Tokyo"), pd.Timedelta(1), pd.Period("2020Q1"), np.int8(1)]
    zones = ["UTC", "Europe/Berlin", dt.timezone(dt.timedelta(minutes=-90))]
    return [
        *(numbers.astype(each) for each in ("?", "i1", "u8", "f4", "f8", "c16")),
        *(pd.array(gaps, each) for each in ("Int8", "UInt64", "Float32")),
        pd.array([None if n is None else n > 2 for n in gaps], "boolean"),
        *(pd.array(words, each) for each in ("str", "string[python]", "string[pyarrow]")),
        *(pd.Series(each, dtype=object) for each in (words, (cells * rows)[:rows])),
        pd.Series([np.nan if each is None else "a\0" for each in words], dtype=object),
        pd.Series(list(times), dtype=object),
        *(pd.Categorical(words), pd.Categorical(times, ordered=True), pd.cut(numbers, [0, 2, 9])),
        *(times.as_unit(unit) for unit in ("s", "ns")),
        *(times.tz_localize("UTC").tz_convert(zone) for zone in zones),
        *(
            pd.to_timedelta(gaps, "s"),
            times.to_period("2D"),
            pd.interval_range(0, rows or 1)[:rows],
        ),
    ]


def samples():
    import pandas as pd

    made = {}
    for rows in (0, 3, 20):
        series = [pd.Series(each, dtype=each.dtype) for each in columns(rows)]
        made[f"frame {rows}"] = pd.DataFrame({f"c{n}": each for n, each in enumerate(series)})
    indexes = [pd.Index(each, dtype=each.dtype, name=("a", 1)) for each in columns(3)]
    made["indexed"] = [pd.Series([1, 2, 3], each, name=5) for each in indexes]
    made["labelled"] = [pd.DataFrame([[1, 2.5, "a"]], columns=each) for each in indexes]
    made["indexes"] = indexes
    made["names"] = pd.DataFrame(
        [range(7)], columns=["", "a/b", ".x", "name", "values", "a.b", "a"]
    )
    made["twice"] = pd.DataFrame([[1, "b"]], columns=["a", "a"])
    made["empty"] = [pd.DataFrame(), pd.DataFrame(index=range(3)), pd.Series(dtype=float)]
    made["strided"] = pd.DataFrame(np.arange(6000.0).reshape(-1, 3))[::-2]
    made["grouped"] = made["frame 20"].groupby(["c11", "c23"], dropna=False)[["c1"]].agg(["min"])
    made["data"] = pd.DataFrame({"a": [1]})
    shared = [pd.Timestamp(0), pd.Interval(0, 1)]
    made["data"].attrs = {"a": shared, "b": shared}
    return made


def check_samples(file):
    assert_equal(portackpt.load(file), samples())


def test_tables_load_exactly_in_a_fresh_process_without_trust(file):
    portackpt.save(samples(), file)
    in_fresh_process(check_samples, file)


def test_the_vector_loads_exactly_whatever_arrays_are_asked_for():
    for options in ({}, {"arrays": "torch", "dtype": torch.float16, "device": "meta"}):
        loaded = portackpt.load(VECTORS / "valid/tables.h5", **options)
        assert_equal(loaded, vector_libraries.tables())


def test_h5py_reads_the_columns(pd, file):
    portackpt.save({"log": pd.DataFrame({"loss": np.arange(20.0), "split": "train"})}, file)
    with h5py.File(file) as plain:
        assert plain["log/data/loss"][()].tolist() == list(range(20))
        assert plain["log/data/split/values"][()].tolist() == [b"train"] * 20


def test_a_background_save_has_the_values_of_its_start(pd, file):
    frame = pd.DataFrame({"a": np.zeros(100_000)})
    saving = portackpt.save_async(frame, file)
    frame.loc[:, "a"] = 1.0
    saving.result()
    assert portackpt.load(file)["a"].sum() == 0


def test_restore_replaces_a_table_and_clone_copies_it(pd, file):
    tree = vector_libraries.tables()
    portackpt.save(tree, file)
    target = {**tree, "frame": pd.DataFrame(), "series": None, "scalars": []}
    portackpt.restore(target, file)
    assert_equal(target, tree)
    copy = portackpt.move(portackpt.clone(tree), "cpu")
    assert_equal(copy, tree)
    copy["by_position"].iloc[0, 0] = 9
    assert tree["by_position"].iloc[0, 0] == 1


def holding(table):
    model = torch.nn.Linear(1, 1)
    model.log = table
    return model


def test_as_an_attribute_it_is_restored_like_an_array(pd, file):
    saved = pd.DataFrame({"loss": [0.5, 0.25]})
    portackpt.save(holding(saved), file)
    assert_equal(portackpt.load(file).log, saved)
    for target in (holding(saved * 0), holding(pd.DataFrame()), holding(None)):
        portackpt.restore(target, file)
        assert_equal(target.log, saved)
    target = holding(saved[:1])
    with pytest.raises(portackpt.MismatchError, match=r"log is .*pass attributes=True"):
        portackpt.restore(target, file)
    portackpt.restore(target, file, attributes=True)
    assert_equal(target.log, saved)


@pytest.mark.parametrize(("label", "part"), [("a", "index"), ("a", "data/a/values"), (0, "data/0")])
def test_what_a_frame_needs_cannot_be_excluded(pd, file, label, part):
    with pytest.raises(portackpt.MismatchError, match="without which log could not be loaded"):
        portackpt.save({"log": pd.DataFrame({label: ["x"]})}, file, exclude=f"log/{part}")


def test_a_column_can_be_excluded_or_selected(pd, file):
    frame = pd.DataFrame({"a": [1], "b": [2]})
    portackpt.save({"log": frame}, file, exclude="log/data/a")
    assert_equal(portackpt.load(file)["log"], frame[["b"]])
    assert portackpt.load(file, select="log/data/b")["log"]["data"]["b"].tolist() == [2]


@pytest.mark.parametrize("dtype", ["Sparse[int]", "int64[pyarrow]", "longdouble"])
def test_another_dtype_is_refused_until_it_is_converted(dtype, pd, file):
    frame = pd.DataFrame({"a": [1, 0]}).astype(dtype)
    with pytest.raises(portackpt.UnsupportedError, match=r"log is .* column 'a' .* astype"):
        portackpt.save({"log": frame}, file)
    portackpt.save(frame.astype(object), file)
    assert_equal(portackpt.load(file), frame.astype(object))


def test_a_zone_or_a_frequency_without_a_name_is_refused_until_it_is_changed(pd, file):
    step = pd.offsets.CustomBusinessDay(holidays=["2020-01-02"])
    index = pd.date_range("2020", periods=3, freq=step, tz="dateutil/Europe/Berlin")
    with pytest.raises(portackpt.UnsupportedError, match="tz_convert"):
        portackpt.save(index, file)
    with pytest.raises(portackpt.UnsupportedError, match="freq to None"):
        portackpt.save(pd.date_range("2020", periods=3, freq=step), file)
    index = index.tz_convert("Europe/Berlin")
    index.freq = None
    portackpt.save(index, file)
    assert_equal(portackpt.load(file), index)


@pytest.mark.parametrize(
    ("path", "make"),
    [
        ("data/when/dtype", lambda: "datetime64[s, dateutil//etc/passwd]"),
        ("data/when/zone", lambda: "dateutil//etc/passwd"),
        ("data/mixed/values", lambda: range(10**12)),
        ("data/split/categories", lambda: {"range": range(10**12), "name": None}),
        ("data/split/codes", lambda: np.int8([0, 2])),
        ("data/count/mask", lambda: np.zeros(1, bool)),
        ("index", lambda: {"range": range(10**12), "name": None}),
        ("columns", lambda: {"range": range(10**12), "name": None}),
        ("columns/labels", lambda: {"dtype": "object", "values": ["loss"] * 11}),
        ("index/name", lambda: forging.reference(".levels/59")),
    ],
)
def test_a_forged_field_is_refused(path, make, file):
    root = forging.nodes_of(vector_libraries.tables()["frame"])
    above, _, name = path.rpartition("/")
    root.at(above).children[name] = forging.value(make())
    root.children[".levels"] = forging.doubled("tuple", ".levels")
    forging.write(root, file)
    with pytest.raises(portackpt.Error):
        portackpt.load(file)


def test_a_long_string_is_not_copied_for_each_of_many_links(pd, file):
    root = forging.nodes_of(pd.Series(["a"] * 2000, dtype="string"))
    root.at("data").children["values"] = forging.group("list", [forging.value("a" * 10**5)] * 2000)
    forging.write(root, file)
    with pytest.raises(portackpt.LimitError):
        portackpt.load(file)


def test_the_command_shows_columns(pd, tmp_path):
    files = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for count, file in enumerate(files):
        portackpt.save({"log": pd.DataFrame({"loss": [0.5, count]})}, file)
    assert "loss" in run_python("-m", "portackpt", "inspect", files[0], "log").stdout
    assert "log/data/loss" in run_python("-m", "portackpt", "diff", *files, check=False).stdout


WITHOUT = """
import sys, portackpt
assert portackpt.load(sys.argv[1], select="step") == {"step": 1} and "pandas" not in sys.modules
sys.modules["pandas"] = None
print(portackpt.load(sys.argv[1], rebuild=False)["log"]["data"])
portackpt.load(sys.argv[1])
"""


def test_without_the_library_it_is_plain_data(pd, file):
    portackpt.save({"log": pd.DataFrame({"a": [1, 2]}), "step": 1}, file)
    done = run_python("-c", WITHOUT, file, check=False)
    assert done.stdout == "{'a': array([1, 2])}\n"
    assert "log needs pandas, which is not installed" in done.stderr


def save_registered(file):
    import pandas as pd

    portackpt.register(pd.DataFrame, lambda frame: frame.to_dict("list"), pd.DataFrame)
    portackpt.save([pd.DataFrame({"a": [1]})], file)
    assert_equal(portackpt.load(file, trusted=[pd.DataFrame]), [pd.DataFrame({"a": [1]})])
    assert portackpt.load(file, rebuild=False) == [{"a": [1]}]


def test_a_registration_comes_first(file):
    in_fresh_process(save_registered, file)


def test_attrs_that_pandas_could_not_copy_are_refused_both_ways(pd, file):
    def doubled(container):
        value = container([1])
        for _ in range(17):
            value = container([value, value])
        return value

    series = pd.Series([1])
    series.attrs = {"a": doubled(tuple)}
    with pytest.raises(portackpt.UnsupportedError, match="use lists in place of"):
        portackpt.save(series, file)
    series.attrs = {"a": doubled(list)}
    portackpt.save(series, file)
    assert portackpt.load(file).attrs == series.attrs
    root = forging.nodes_of(series)
    root.children["attrs"] = forging.group("dict", {"a": forging.doubled("tuple", "attrs/a")})
    forging.write(root, file)
    with pytest.raises(portackpt.Error, match="attrs repeat"):
        portackpt.load(file)


class Label:
    def __init__(self, text):
        self.text = text


@pytest.mark.parametrize(
    "make",
    [
        lambda pd, label: pd.Series([1], name=label),
        lambda pd, label: pd.Series(pd.Categorical([label])),
        lambda pd, label: pd.DataFrame({"a": [1]}, pd.Index([1], name=label)),
        lambda pd, label: pd.MultiIndex.from_tuples([(label, 1)]),
    ],
)
def test_a_table_with_objects_for_names_or_categories_is_read_as_its_fields(pd, file, make):
    portackpt.save(make(pd, Label("mine")), file)
    assert "{'text': 'mine'}" in repr(portackpt.load(file, rebuild=False))


def test_tables_in_the_tree_stay_the_same_objects(pd, file):
    saved = {"log": pd.DataFrame({"loss": [0.5, 0.25]}), "best": pd.Series([1.0], name="best")}
    portackpt.save(saved, file)
    log, best = pd.DataFrame({"other": [1]}), pd.Series([], dtype=int)
    portackpt.restore({"log": log, "best": best}, file)
    pd.testing.assert_frame_equal(log, saved["log"])
    pd.testing.assert_series_equal(best, saved["best"])

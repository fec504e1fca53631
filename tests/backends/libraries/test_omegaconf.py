import ast
import dataclasses
import pathlib
import re

import h5py
import numpy as np
import pytest
import torch
from spec.make_vectors import VECTORS
from spec.vector_libraries import Schema, Speed
from support import forging
from support.processes import in_fresh_process, run_python

import portackpt
from portackpt._file.native import open_sealed
from spec import vector_libraries

pytestmark = pytest.mark.slow

CALLS = []


@pytest.fixture(autouse=True)
def oc():
    """OmegaConf, with a resolver that no test may call."""
    oc = pytest.importorskip("omegaconf").OmegaConf
    oc.register_resolver("spy", lambda *_: CALLS.append(1), replace=True)
    yield oc
    calls, CALLS[:] = len(CALLS), []
    assert not calls


def create(items, **options):
    from omegaconf import OmegaConf

    return OmegaConf.create(items, **options)


def holding(config):
    model = torch.nn.Linear(1, 1)
    model.config = config
    return model


def offered(error):
    return ast.literal_eval(re.search(r"trusted=(\[.*?\])", str(error.value))[1])


ITEMS = {
    "a": {"b": [1, {"c": "${n}"}, (2.5, None)], 3: b"x", 0.5: True, "a/b.c": list(range(20))},
    "n": 2**70,
    "missing": "???",
    "literal": "\\???",
    "escaped": "\\${oc.env:HOME}",
    "url": "http://${n}:80",
    "path": pathlib.Path("a"),
    "empty": [{}, [], (), ()],
}


def check_items(file):
    from omegaconf import OmegaConf

    loaded, expected = portackpt.load(file), create(ITEMS)
    assert OmegaConf.to_yaml(loaded) == OmegaConf.to_yaml(expected)
    assert loaded == expected
    assert OmegaConf.missing_keys(loaded) == {"missing"}
    loaded.n = 5
    assert (loaded.a.b[1].c, loaded.literal) == (5, "???")


@pytest.mark.parametrize("save", [portackpt.save, lambda *a: portackpt.save_async(*a).result()])
def test_a_config_loads_in_a_fresh_process_without_trust(save, file):
    save(create(ITEMS), file)
    in_fresh_process(check_items, file)


def test_h5py_and_rebuild_false_show_plain_items(file):
    portackpt.save({"config": create(ITEMS), "list": create([1, "${spy:}"])}, file)
    assert portackpt.load(file, rebuild=False) == {"config": ITEMS, "list": [1, "${spy:}"]}
    assert portackpt.load(file, select="config/a/b/1") == {
        "config": {"a": {"b": {1: {"c": "${n}"}}}}
    }
    with h5py.File(file) as plain:
        assert plain["config/a/b/1/c"][()] == b"${n}"


def test_the_vector_keeps_flags_and_interpolations(oc):
    loaded = portackpt.load(VECTORS / "valid/configs.h5", trusted=["omegaconf", Schema, Speed])
    assert loaded == vector_libraries.configs()
    for part in (loaded["config"].model, loaded["part"]):
        assert (part.lr, oc.is_struct(part), oc.is_readonly(part)) == (0.5, True, None)
        assert oc.is_readonly(part.sizes)


@pytest.mark.parametrize(
    "items",
    [
        {"a": "${spy:}"},
        {"a": {"b": [1, "x${ spy : 1 }"]}},
        {"a": ["${spy:}"] * 20},
        {"a": "${b.${spy:}}"},
        {"a": "${b[${spy:}]}"},
        {"a": "${${b}:1}", "b": "spy"},
        {"a": {"}${spy:": 1}},
        {"a": "\0${spy:}"},
        {"a": "long" * 2000 + "${spy:}"},
    ],
    ids=lambda items: ascii(items)[:30],
)
def test_a_resolver_needs_trust(items, oc, file):
    portackpt.save({"config": create(items)}, file)
    with pytest.raises(portackpt.UntrustedError, match=r"config/a.*calls a resolver") as error:
        portackpt.load(file)
    with pytest.raises(portackpt.UntrustedError):
        portackpt.restore({"config": create({})}, file)
    for trusted in (offered(error), ["omegaconf"]):
        assert oc.to_container(portackpt.load(file, trusted=trusted)["config"]) == items


@pytest.mark.parametrize(
    "make",
    [
        lambda: forging.reference("text"),
        lambda: forging.value(np.str_("${spy:}")),
        lambda: forging.value(type(torch.__version__)("${spy:}")),
        lambda: forging.group("ordered_dict", {"a": "${spy:}"}),
    ],
)
def test_a_resolver_in_disguise_needs_trust(make, file):
    root = forging.nodes_of({"text": "${spy:}", "config": create({"a": 1})})
    root.children["config"].children["a"] = make()
    forging.write(root, file)
    with pytest.raises(portackpt.UntrustedError):
        portackpt.load(file)


def test_a_config_cannot_stand_for_more_than_its_file(file):
    root = forging.nodes_of({"config": create({"a": 1})})
    root.children["config"].children["a"] = forging.doubled("list", "config/a")
    forging.write(root, file)
    with pytest.raises(portackpt.FormatError, match="twice"):
        portackpt.load(file)


def test_restore_trusts_a_call_that_the_target_has_in_that_place(oc, file):
    portackpt.save({"config": create({"a": ["${spy:1}"], "b": 2})}, file)
    target = {"config": create({"a": ["${spy:1}"], "b": 0})}
    portackpt.restore(target, file)
    assert oc.to_container(target["config"]) == {"a": ["${spy:1}"], "b": 2}
    for other in ({"a": ["${spy:2}"]}, {"b": ["${spy:1}"]}):
        with pytest.raises(portackpt.UntrustedError):
            portackpt.restore({"config": create(other)}, file)


def test_restore_does_not_trust_a_call_whose_argument_the_file_supplies(file):
    portackpt.save({"config": create({"a": "${spy:${b}}", "b": "theirs"})}, file)
    with pytest.raises(portackpt.UntrustedError):
        portackpt.restore({"config": create({"a": "${spy:${b}}", "b": "ours"})}, file)


def test_the_items_of_a_list_config_are_selected_like_those_of_a_list(file):
    portackpt.save({"config": create(["a", "b"]), "plain": ["a", "b"]}, file)
    assert portackpt.load(file, select="*/1") == {"config": {1: "b"}, "plain": {1: "b"}}


def test_a_config_at_the_root_is_restored_in_place(file):
    portackpt.save(create({"a": 1, "b": {"c": "${a}"}}), file)
    target = create({"old": 0})
    portackpt.restore(target, file)
    target.a = 2
    assert target == {"a": 2, "b": {"c": 2}}


def test_a_part_of_a_config_is_not_restored(file):
    portackpt.save({"config": create({"a": 1, "b": 2})}, file)
    target = {"config": create({"a": 0, "b": 0})}
    with pytest.raises(portackpt.MismatchError, match="all of it"):
        portackpt.restore(target, file, select="config/a")
    portackpt.restore(target, file, select="config")
    assert target["config"] == {"a": 1, "b": 2}


def test_as_an_attribute_it_is_compared_and_taken_on_request(oc, file):
    saved, own = {"a": 1, "b": "${spy:}"}, {"a": 2, "b": "${spy:}"}
    portackpt.save(holding(create(saved)), file)
    target = holding(create(own))
    [difference] = portackpt.restore(target, file).differences
    assert (difference.path, difference.saved, difference.current) == ("config", saved, own)
    assert oc.to_container(target.config) == own
    portackpt.restore(target, file, attributes=True)
    assert oc.to_container(target.config) == saved
    assert portackpt.restore(target, file).differences == []
    with pytest.raises(portackpt.UntrustedError):
        portackpt.restore(holding(create({"a": 2, "b": ""})), file, attributes=True)
    assert oc.to_container(portackpt.load(file, trusted="omegaconf").config) == saved


def test_a_part_takes_along_what_its_interpolations_need(file):
    whole = {"lr": "${base}", "base": 1, "key": "${spy:}", "net": {"x": {"y": "${lr}"}, "z": [2]}}
    config = create(whole)
    portackpt.save([config.net.x, config.net.z], file)
    assert portackpt.load(file) == [{"y": 1}, [2]]
    assert b"spy" not in file.read_bytes()


def test_a_structured_config_is_ordinary_unless_its_classes_are_known(oc, file):
    portackpt.save({"config": oc.structured(Schema(4, Speed.SLOW))}, file)
    loaded = portackpt.load(file)["config"]
    assert (loaded, oc.get_type(loaded)) == ({"width": 4, "speed": "SLOW"}, dict)
    target = {"config": oc.structured(Schema)}
    portackpt.restore(target, file)
    trusted = portackpt.load(file, trusted=[Schema, Speed])["config"]
    for config in (oc.merge(Schema, loaded), target["config"], trusted):
        assert oc.to_object(config) == Schema(4, Speed.SLOW)


@dataclasses.dataclass(frozen=True)
class Unusual:
    either: int | list[int] = 1
    nested: Schema | None = None
    later: list[int] = "???"
    same: Schema = "${nested}"


def test_unions_and_absent_parts_of_a_schema_are_plain_values(oc, file):
    config = oc.structured(Unusual)
    portackpt.save(config, file)
    loaded = portackpt.load(file)
    assert (oc.to_container(loaded), oc.is_readonly(loaded)) == (oc.to_container(config), True)


def test_clone_and_move_resolve_nothing(oc):
    config = create({"a": "${spy:}", "b": {"c": 1}})
    copy = portackpt.move(portackpt.clone(holding(config)), "cpu").config
    copy.b.c = 2
    assert (oc.to_container(copy), config.b.c) == ({"a": "${spy:}", "b": {"c": 2}}, 1)


def test_objects_in_a_config_need_trust_and_are_moved(file):
    config = create({"a": {"w": torch.ones(2)}}, flags={"allow_objects": True})
    portackpt.save(config, file)
    with pytest.raises(portackpt.UntrustedError, match="a/w, which is not a plain value"):
        portackpt.load(file)
    assert portackpt.load(file, trusted="omegaconf").a.w.tolist() == [1, 1]
    assert portackpt.move([config], "meta")[0].a.w.is_meta


def test_the_command_shows_interpolations_as_they_are_written(tmp_path):
    files = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for count, file in enumerate(files):
        portackpt.save({"config": create({"home": "${oc.env:HOME}", "n": count})}, file)
    assert "${oc.env:HOME}" in run_python("-m", "portackpt", "inspect", files[0], "config").stdout
    assert "config/n" in run_python("-m", "portackpt", "diff", *files, check=False).stdout


WITHOUT = """
import sys, portackpt
assert portackpt.load(sys.argv[1], select="step") == {"step": 1} and "omegaconf" not in sys.modules
sys.modules["omegaconf"] = None
print(portackpt.load(sys.argv[1], rebuild=False))
portackpt.load(sys.argv[1])
"""


def test_without_the_library_it_is_plain_data(file):
    portackpt.save({"config": create({"a": ["${b}"]}), "step": 1}, file)
    done = run_python("-c", WITHOUT, file, check=False)
    assert done.stdout == "{'config': {'a': ['${b}']}, 'step': 1}\n"
    assert "config needs omegaconf, which is not installed" in done.stderr


AS_OBJECTS = VECTORS / "valid/configs-as-objects.h5"


def test_configs_that_are_stored_as_objects_load_and_restore():
    expected = vector_libraries.objects()["config"]
    with pytest.raises(portackpt.UntrustedError) as error:
        portackpt.load(AS_OBJECTS)
    assert portackpt.load(AS_OBJECTS, trusted=offered(error))["config"] == expected
    target = {"config": create({"a": [1]})}
    with pytest.raises(portackpt.UntrustedError):
        portackpt.restore(target, AS_OBJECTS)
    portackpt.restore(target, AS_OBJECTS, trusted=["typing.Any"])
    assert target["config"] == expected


def test_an_attribute_that_is_stored_as_an_object_is_compared_and_taken():
    target = vector_libraries.objects()
    target["model"].config.width = 1
    [difference] = portackpt.restore(target, AS_OBJECTS, trusted=["typing.Any"]).differences
    assert (difference.saved, difference.current) == (8, 1)
    portackpt.restore({"model": target["model"]}, AS_OBJECTS, attributes=True)
    assert target["model"].config.width == 8


def test_a_config_admits_its_classes_inside_a_list_that_is_replaced(oc, file):
    portackpt.save({"all": [oc.structured(Schema(4, Speed.SLOW))]}, file)
    target = {"all": [oc.structured(Schema)]}
    portackpt.restore(target, file)
    assert oc.to_object(target["all"][0]) == Schema(4, Speed.SLOW)
    root = forging.nodes_of({"all": [None]})
    with open_sealed(AS_OBJECTS) as old:
        root.children["config"] = forging.copied(old.root.children["config"])
    root.at("all").children["0"] = root.children["config"]
    forging.write(root, file)
    target = {"all": [create({"a": [1]})]}
    portackpt.restore(target, file, trusted=["typing.Any"])
    assert target["all"] == [vector_libraries.objects()["config"]]


def save_registered(file):
    from omegaconf import DictConfig, OmegaConf

    portackpt.register(DictConfig, OmegaConf.to_yaml, OmegaConf.create)
    portackpt.save([create({"a": 1})], file)
    assert portackpt.load(file, trusted=[DictConfig]) == [{"a": 1}]
    assert portackpt.load(file, rebuild=False) == ["a: 1\n"]


def test_a_registration_comes_first(file):
    in_fresh_process(save_registered, file)


@pytest.mark.parametrize("part", [lambda config: config, lambda config: config.model])
def test_an_excluded_config_is_not_in_the_file_under_the_model(file, part):
    config, model = create({"model": {"notes": "private rows"}}), torch.nn.Linear(1, 1)
    model.config = part(config)
    portackpt.save({"model": model, "cfg": config}, file, exclude="cfg")
    assert b"private rows" not in file.read_bytes()


def test_a_config_in_the_tree_stays_the_same_object(file):
    portackpt.save({"cfg": create({"lr": 0.5})}, file)
    portackpt.restore({"cfg": (own := create({"lr": 0.1}))}, file)
    assert own.lr == 0.5


class Holder:
    def __init__(self, config=None):
        self.config = config

    def state_dict(self):
        return {"config": self.config}

    def load_state_dict(self, state):
        self.config = state["config"]


def test_the_targets_resolver_is_not_trusted_for_other_objects_load_code(file, oc):
    config, own = (oc.create({"home": "${oc.env:HOME}"}) for _ in range(2))
    portackpt.save({"config": config, "holder": Holder(config)}, file)
    portackpt.restore({"config": own}, file)
    with pytest.raises(portackpt.UntrustedError, match="holder/config/home"):
        portackpt.restore({"config": own, "holder": Holder()}, file)

import ast
import functools
import importlib
import os
import re
import sys

import pytest
import torch
from support.trees import round_trip
from torch import nn

import portackpt
from portackpt import UnsupportedError, UntrustedError

SOURCE = """
import dataclasses, enum, torch

class Net(torch.nn.Linear): pass
class Descent(torch.optim.SGD): pass
class Warmup(torch.optim.lr_scheduler.ConstantLR): pass
class Mode(enum.Enum): FAST = 1
class Plain: pass

@dataclasses.dataclass
class Options:
    mode: Mode

def function(): pass
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """The module `shop.models`, of a package that can be imported."""
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").write_text("from .models import Net")
    (tmp_path / "shop" / "models.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("shop.models")
    forget_the_shop()


def forget_the_shop():
    for name in ("shop", "shop.models"):
        sys.modules.pop(name, None)


def names_to_paste(file, **options):
    with pytest.raises(UntrustedError, match=r"run\.h5: .*rebuild=False") as raised:
        portackpt.load(file, **options)
    return ast.literal_eval(re.search(r"trusted=(\[.*\])", str(raised.value))[1])


def test_one_error_lists_every_name_ready_to_paste_and_nothing_is_imported(shop, file):
    portackpt.save({"model": shop.Net(1, 1), "rest": [shop.Plain(), shop.function]}, file)
    forget_the_shop()
    names = names_to_paste(file)
    assert names == ["shop.models.Net", "shop.models.Plain", "shop.models.function"]
    assert type(portackpt.load(file, rebuild=False)["rest"][0]) is dict
    assert "shop" not in sys.modules
    assert type(portackpt.load(file, trusted=names)["model"]) is sys.modules["shop"].Net


def test_the_error_says_where_a_name_is_needed(shop):
    with pytest.raises(UntrustedError, match=r"such as 'shop\.models\.Net' at model/0;"):
        round_trip({"model": nn.Sequential(shop.Net(1, 1))})


def test_trusted_takes_objects_full_names_public_names_and_packages(shop):
    for entry in (shop.Net, "shop.models.Net", "shop.Net", "shop", "shop.models", shop):
        assert type(round_trip(shop.Net(1, 1), trusted=[entry])) is shop.Net
        assert type(round_trip(shop.Net(1, 1), trusted=entry)) is shop.Net


def test_a_package_admits_modules_optimizers_schedulers_enums_and_dataclasses(shop):
    model = shop.Net(1, 1)
    optimizer = shop.Descent(model.parameters())
    tree = [model, optimizer, shop.Warmup(optimizer), shop.Options(shop.Mode.FAST)]
    assert list(map(type, round_trip(tree, trusted="shop"))) == list(map(type, tree))


def test_a_package_admits_no_function_no_other_class_and_no_class_as_a_callable(shop, file):
    portackpt.save([shop.function, shop.Plain(), shop.Net(1, 1), functools.partial(shop.Net)], file)
    expected = ["shop.models.Net", "shop.models.Plain", "shop.models.function"]
    assert names_to_paste(file, trusted="shop") == expected


def test_a_package_is_matched_by_whole_components(shop, file):
    portackpt.save(shop.Net(1, 1), file)
    assert names_to_paste(file, trusted=["sho", "shop.model"]) == ["shop.models.Net"]


def test_a_package_does_not_admit_what_it_merely_imports(shop, file):
    disguised = type("torch.nn.DataParallel", (nn.Module,), {"__module__": "shop.models"})
    portackpt.save(disguised(), file)
    assert names_to_paste(file, trusted="shop") == ["shop.models.torch.nn.DataParallel"]


def test_torch_is_never_trusted_by_prefix(file):
    portackpt.save([torch.ao.nn.quantized.FloatFunctional(), torch.load, os.getcwd, eval], file)
    names = names_to_paste(file, trusted=["torch", "torch.ao", "builtins"])
    assert [name.rpartition(".")[2] for name in names] == [
        "eval",
        "getcwd",
        "FloatFunctional",
        "load",
    ]


def test_a_trusted_name_that_cannot_be_imported_says_so(shop, file):
    portackpt.save({"model": shop.Net(1, 1)}, file)
    del shop.Net
    for trusted in ("shop", "shop.models.Net"):
        with pytest.raises(
            UnsupportedError, match=r"model needs 'shop\.models\.Net', which cannot"
        ):
            portackpt.load(file, trusted=trusted)


def test_a_function_that_a_decorator_made_goes_by_its_public_name(file):
    portackpt.save(nn.functional.max_pool2d, file)
    assert names_to_paste(file) == ["torch.nn.functional.max_pool2d"]
    assert portackpt.load(file, trusted=names_to_paste(file)) is nn.functional.max_pool2d


def test_a_local_class_is_trusted_as_an_object():
    class Local(nn.Module):
        pass

    assert type(round_trip(Local(), trusted=Local)) is Local


def test_a_class_of_the_training_script_is_found_under_the_scripts_module_name(shop, file):
    portackpt.save(type("Net", (nn.Linear,), {"__module__": "__main__"})(1, 1), file)
    assert type(portackpt.load(file, trusted=shop.Net)) is shop.Net
    assert names_to_paste(file, trusted=shop.Descent) == ["__main__.Net"]


def test_there_is_no_switch_that_trusts_everything():
    with pytest.raises(TypeError, match="a list of the classes"):
        round_trip([], trusted=True)

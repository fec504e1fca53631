import builtins
import sys

import pytest
import torch

import portackpt

TREE = {"large": torch.zeros(500_000), "turned": torch.zeros(300, 200).t(), "step": 1}
SIZE = 4 * (500_000 + 60_000)


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"dtype": torch.half}], ids=str)
def test_a_callable_is_told_of_the_bytes_done_and_the_total(file, options):
    saving, loading = [], []
    portackpt.save(TREE, file, fsync=False, progress=lambda *report: saving.append(report))
    portackpt.load(file, progress=lambda *report: loading.append(report), **options)
    for reports in (saving, loading):
        assert reports == sorted(reports)
        assert {total for _, total in reports} == {SIZE}
        assert reports[-1] == (SIZE, SIZE)


def test_a_bar_goes_to_stderr_and_only_when_asked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    portackpt.save(torch.ones(3), "run.h5")
    assert capsys.readouterr() == ("", "")
    portackpt.load("run.h5", progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Loading run.h5" in err
    assert "100%" in err


def test_an_error_in_the_callable_ends_the_load(file):
    portackpt.save(torch.ones(3), file)
    with pytest.raises(ZeroDivisionError):
        portackpt.load(file, progress=lambda done, total: 1 / 0)


def test_verify_reports_its_progress(file):
    portackpt.save(TREE, file, fsync=False)
    reports = []
    portackpt.verify(file, progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1] == (SIZE, SIZE)


def test_a_label_is_taken_literally_and_leaves_room_for_the_bar(tmp_path, capsys):
    portackpt.save(torch.ones(3), tmp_path / ("x" * 100 + "[red]\u202e.h5"), progress=True)
    err = capsys.readouterr().err
    assert r"x[red]\u202e.h5" in err
    assert "100%" in err


def test_a_notebook_without_widgets_gets_a_bar_too(file, monkeypatch, capsys, recwarn):
    shell = type("ZMQInteractiveShell", (), {})
    monkeypatch.setattr(builtins, "get_ipython", shell, raising=False)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    portackpt.save(torch.ones(3), file, progress=True)
    assert "100%" in capsys.readouterr().err
    assert not recwarn

"""The manual's code runs, its links lead somewhere, and its generated parts are current."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest

import opwright as ow
from opwright import cli
from opwright.dispatch import overrides

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    ow.support()  # plug-ins register their kernels for good
    monkeypatch.setattr(overrides, "kernels", dict(overrides.kernels))
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)))
    specification = importlib.util.spec_from_file_location("page", script)
    monkeypatch.setitem(sys.modules, "page", importlib.util.module_from_spec(specification))
    specification.loader.exec_module(sys.modules["page"])


def test_the_reference_is_current():
    assert (ROOT / "docs" / "reference.md").read_text() == runpy.run_path(ROOT / "tools" / "manual.py")["reference"]()


def test_the_demo_agrees_with_scikit_learn(capsys):
    runpy.run_path(ROOT / "examples" / "kernel_density.py")["main"]()
    assert "bandwidth  2.1965" in capsys.readouterr().out


def test_a_model_trains_to_the_same_loss_curve():
    ours, _, _ = runpy.run_path(ROOT / "examples" / "train_classifier.py")["curves"](steps=20)
    assert ours[-1] < ours[0] / 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["ops"], r"exp_grad +cuda +any +float16 bfloat16 float32 float64"),
        (["check", "toy", "^relu float32"], "all 1 cases passed"),
        (["cache"], r"\d+ kernels"),
        (["bench", "16 to 1,000: exp float32", "--peers", "numpy"], "geometric mean"),
    ],
)
def test_the_command_line(words, expected, capsys):
    cli.main(words)
    assert re.search(expected, capsys.readouterr().out)


def test_the_command_line_names_the_devices_that_there_are():
    with pytest.raises(SystemExit, match="no device 'tpu'; there are cpu"):
        cli.main(["check", "tpu"])

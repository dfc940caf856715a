"""The examples in the manual and the docstrings run, as does the gallery, and links work."""

import doctest
import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

import gpusmooth

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_examples_run_and_links_exist(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        for library in re.findall(r"(?m)^import (torch|jax)$", example):
            pytest.importorskip(library)
        exec(example, namespace)
    pyplot.close("all")


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("docs/gallery/*.py")), ids=lambda path: path.name
)
def test_gallery_script_draws_every_panel(script, monkeypatch):
    monkeypatch.setattr(pyplot, "show", lambda: None)
    figure = runpy.run_path(str(script))["figure"]
    figure.canvas.draw()
    assert all(ax.lines for ax in figure.axes) and script.with_suffix(".png").exists()
    pyplot.close("all")


def list_public_objects():
    objects = [getattr(gpusmooth, name) for name in gpusmooth.__all__ if name != "compat"]
    for result_type in (gpusmooth.Fit, gpusmooth.PolyFit):
        members = [value for name, value in vars(result_type).items() if not name.startswith("_")]
        objects += filter(inspect.isfunction, members)
    return [*objects, gpusmooth.compat.lowess]


def run_examples(documented):
    (examples, *_) = doctest.DocTestFinder(recurse=False).find(documented, globs={})
    failed, attempted = doctest.DocTestRunner().run(examples)
    pyplot.close("all")
    assert attempted and not failed


@pytest.mark.parametrize("public", list_public_objects(), ids=lambda public: public.__qualname__)
def test_docstring_has_examples_and_describes_every_parameter(public):
    run_examples(public)
    if inspect.isfunction(public):
        parameters, _ = inspect.getdoc(public).split("Parameters\n---")[1].split("Returns\n---")
        described = ", ".join(re.findall(r"(?m)^(\w[\w, ]*) : ", parameters)).split(", ")
        assert described == [
            name for name in inspect.signature(public).parameters if name != "self"
        ]


def test_bind_docstring_example_runs():
    run_examples(importlib.import_module("gpusmooth._engines.specialize").bind)

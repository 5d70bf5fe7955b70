"""What the docs and the README's commands promise."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import jaxsparse

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python(*arguments, cwd=ROOT):
    """Runs as a user's program does, with XLA's own flags."""
    env = {key: value for key, value in os.environ.items() if key != "XLA_FLAGS"}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))
        for page in PAGES
        if "```python" in page.read_text()
    ],
)
def test_examples_run(page, tmp_path):
    """A page's examples run in order, in a folder that holds its YAML example."""
    blocks = re.findall(r"```(python|yaml)\n(.*?)```", page.read_text(), re.DOTALL)
    (tmp_path / "config.yaml").write_text("".join(text for kind, text in blocks if kind == "yaml"))
    code = "\n".join(text for kind, text in blocks if kind == "python")
    python("-W", "error::UserWarning", "-c", code, cwd=tmp_path)


def test_links_resolve():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_documented_with_an_example():
    api = (ROOT / "docs/api.md").read_text()
    for name in jaxsparse.__all__:
        assert f"`{name}" in api, name
        assert name == "models" or ">>>" in getattr(jaxsparse, name).__doc__, name


def test_import_is_light():
    loaded = python("-c", "import sys, jaxsparse; print(*sys.modules)").split()
    assert not {"flax", "numba", "matplotlib", "sklearn", "ruamel.yaml", "safetensors"} & set(
        loaded
    )


@pytest.mark.slow
def test_demo(tmp_path):
    rows = [line.split() for line in python("-m", "jaxsparse.demo", cwd=tmp_path).splitlines()[1:7]]
    assert [row[0] for row in rows] == ["dense", "static", "gmp", "set", "rigl", "ste"]
    for name, accuracy, zeros, _ in rows:
        assert float(accuracy[:-1]) > 93 and (float(zeros[:-1]) >= 95) == (name != "dense")

    (tmp_path / "config.yaml").write_text("sparsity: {pattern: 2:4}")
    assert "static 2:4" in python("-m", "jaxsparse.demo", "config.yaml", cwd=tmp_path)

"""The notebooks run as they are. Where jaxsparse is not installed, that includes their `%pip`."""

import importlib.metadata
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

FOLDER = pathlib.Path(__file__).parents[1] / "notebooks"
EACH = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def installed():
    importlib.invalidate_caches()
    return {each.name: each.version for each in importlib.metadata.distributions()}


def execute(path, folder):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    env = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "XLA_FLAGS")
    }
    env |= {"JAXSPARSE_QUICK": "1", "JAX_NUM_CPU_DEVICES": "2"}
    client = nbclient.NotebookClient(nbformat.read(path, 4), timeout=900)
    return client.execute(env=env, cwd=folder)


def has_picture(cells):
    return any("image/png" in out.get("data", {}) for c in cells for out in c.get("outputs", []))


@pytest.mark.notebook
@EACH
def test_runs_and_replaces_no_package(path):
    before = installed()
    try:
        notebook = execute(path, FOLDER)
        after = installed()
    finally:
        if "jaxsparse" not in before:
            subprocess.run([sys.executable, "-m", "pip", "uninstall", "-qy", "jaxsparse"])
    assert has_picture(notebook.cells)
    assert "jaxsparse" in after and before.items() <= after.items()


@pytest.mark.notebook
@pytest.mark.skipif("jaxsparse" in installed(), reason="the notebook would install nothing")
@EACH
def test_an_unset_repository_is_explained(path, tmp_path):
    with pytest.raises(Exception, match=r"REPOSITORY is '\.\.', which is no clone"):
        execute(path, tmp_path)


@EACH
def test_is_stored_with_its_outputs_and_no_paths(path):
    cells = json.loads(path.read_text())["cells"]
    assert has_picture(cells)
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")
    texts = [
        out.get("text", out.get("data", {}).get("text/plain"))
        for c in cells
        for out in c.get("outputs", [])
    ]
    assert not re.search(r"/(tmp|home|root|usr|work|Users)/", str(texts))

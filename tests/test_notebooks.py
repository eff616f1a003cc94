"""The notebooks."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.manual
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_was_committed_with_its_outputs(path, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    def kinds(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return [(output.output_type, output.get("name")) for output in outputs]

    notebook = nbformat.read(path, 4)
    committed = kinds(notebook)
    where = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=600, coalesce_streams=True, resources=where).execute()
    assert kinds(notebook) == committed
    assert ("stream", "stderr") not in committed

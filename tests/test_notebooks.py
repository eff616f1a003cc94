"""The notebooks run, say only what is true, and are stored with clean outputs."""

import json
import re
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
CLAIMS = Path(__file__).with_name("notebook_claims.py")
every_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def kinds_of(notebook):
    return [
        (output.output_type, output.get("name"), sorted(output.get("data", ())))
        for output in outputs_of(notebook)
    ]


def prose_of(notebook):
    text = " ".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    return " ".join(text.split())


def judging_cell(path):
    """A last cell, which prints whether each of the notebook's claims holds of its variables."""
    judge = f"__import__('runpy').run_path({str(CLAIMS)!r})['judge']"
    return nbformat.v4.new_code_cell(f"print({judge}({path.stem!r}, globals()))")


@every_notebook
def test_a_notebook_is_stored_with_clean_outputs(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert "## Exercises" in prose_of(notebook)
    for output in outputs_of(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        assert not any("widget" in kind for kind in output.get("data", ())), "a progress bar"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"\r|/(home|root|tmp|Users|work)/|site-packages|[A-Z]:\\", text)


@every_notebook
@pytest.mark.manual
def test_a_notebook_runs_and_its_claims_hold(path, tmp_path):
    from nbclient import NotebookClient

    notebook = nbformat.read(path, 4)
    stored = kinds_of(notebook)
    notebook.cells.append(judging_cell(path))
    where = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=600, coalesce_streams=True, resources=where).execute()
    verdicts = json.loads(notebook.cells.pop().outputs[-1].text)

    assert kinds_of(notebook) == stored
    assert verdicts
    assert not [words for words in verdicts if words not in prose_of(notebook)], "not in the text"
    assert not [words for words, holds in verdicts.items() if not holds], "false"

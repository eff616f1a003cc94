"""The main job, and the examples in the README and the docs."""

import re
from pathlib import Path

import pytest

from ppl_models.__main__ import main

ROOT = Path(__file__).parents[1]
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text()
]


def test_the_main_job(tmp_path, capsys):
    main(["--figure", str(tmp_path / "states.png")])
    printed = capsys.readouterr().out
    assert re.search(r"true +em +mean +sd .* r_hat", printed)
    assert float(re.search(r"recovers ([\d.]+)%", printed)[1]) > 95
    assert "No problems found." in printed
    assert (tmp_path / "states.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    names = {}
    exec(compile(code, page.name, "exec"), names)
    assert "ppl" in names

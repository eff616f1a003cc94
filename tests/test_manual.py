"""The main job, the examples in the README and the docs, and the manual's build."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ppl_models.__main__ import main

ROOT = Path(__file__).parents[1]
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text(encoding="utf-8")
]


def test_the_main_job(tmp_path, capsys):
    main(["--figure", str(tmp_path / "states.png")])
    printed = capsys.readouterr().out
    assert re.search(r"true +em +mean +sd .* r_hat", printed)
    assert float(re.search(r"recovers ([\d.]+)%", printed)[1]) > 95
    assert "No problems found." in printed
    assert printed.isascii(), "a Windows console may not be able to print anything else"
    assert (tmp_path / "states.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
@pytest.mark.manual
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
    names = {}
    exec(compile(code, page.name, "exec"), names)
    assert "ppl" in names


@pytest.mark.manual
def test_the_manual_builds_without_warnings(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", tmp_path / "html"]
    build = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert build.returncode == 0, build.stderr
    pages = {path.stem for path in (tmp_path / "html" / "notebooks").glob("*.html")}
    assert pages == {path.stem for path in ROOT.glob("notebooks/*.ipynb")}
    assert "plot_trellis" in (tmp_path / "html" / "api.html").read_text(encoding="utf-8")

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
# A block of code, and the block of output after it if there is one.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
DECIMAL = re.compile(r"-?\d+\.\d+")


def test_the_main_job(tmp_path, capsys):
    main(["--figure", str(tmp_path / "states.png")])
    printed = capsys.readouterr().out
    assert re.search(r"true +em +mean +sd .* r_hat", printed)
    assert float(re.search(r"recovers ([\d.]+)%", printed)[1]) > 95
    assert "No problems found." in printed
    assert printed.isascii(), "a Windows console may not be able to print anything else"
    assert (tmp_path / "states.png").read_bytes().startswith(b"\x89PNG")


def agree(shown, printed):
    """Whether two outputs are the same, but for spacing and for 1 in the last decimal shown."""

    def apart(output):
        return DECIMAL.sub(" # ", output).split(), DECIMAL.findall(output)

    (words, numbers), (printed_words, printed_numbers) = apart(shown), apart(printed)
    return words == printed_words and all(
        abs(float(a) - float(b)) < 1.5 * 10.0 ** -len(a.partition(".")[2])
        for a, b in zip(numbers, printed_numbers, strict=True)
    )


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("rest   -0.01 29.3\n3\n", True),
        ("rest 0.02 29.2 3", False),
        ("rest 0.00 -29.2 3", False),
        ("rest 0.00 29.2 4", False),
        ("walk 0.00 29.2 3", False),
        ("rest 0.00 NaN 3", False),
        ("", False),
    ],
)
def test_outputs_may_differ_only_in_the_last_decimal(printed, expected):
    assert agree("rest 0.00 29.2 3", printed) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
@pytest.mark.manual
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # pandas fits its tables to the terminal.
    monkeypatch.setenv("COLUMNS", "80")
    text, names, checked = page.read_text(encoding="utf-8"), {}, 0
    for code, shown in EXAMPLE.findall(text):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        # The README may leave outputs out, to stay short.
        if shown or page.name != "README.md":
            assert agree(shown, printed), f"{code}\nprints\n{printed}\nand not\n{shown}"
        checked += bool(shown)
    assert "ppl" in names
    assert checked == text.count("```text"), "an output must come straight after its example"


def test_every_published_result_names_a_test_that_exists():
    lines = (ROOT / "docs" / "published-results.md").read_text(encoding="utf-8").splitlines()
    rows = [line for line in lines if line.startswith("| ")][1:]
    assert rows
    for row in rows:
        named = re.findall(r"`([\w/]+\.py)::(\w+)`", row)
        assert named, row
        for path, name in named:
            source = (ROOT / "tests" / path).read_text(encoding="utf-8")
            assert f"\ndef {name}(" in source, f"{path} has no {name}"


@pytest.mark.manual
def test_the_manual_builds_without_warnings(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", tmp_path / "html"]
    build = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    assert build.returncode == 0, build.stderr
    pages = {path.stem for path in (tmp_path / "html" / "notebooks").glob("*.html")}
    assert pages == {path.stem for path in ROOT.glob("notebooks/*.ipynb")}
    api = (tmp_path / "html" / "api.html").read_text(encoding="utf-8")
    for method in ("HMMFit.plot_trellis", "HMMFit.dwell_times", "TopicFit.top_words"):
        assert method in api

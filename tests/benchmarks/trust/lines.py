"""The file of results, with a JSON line for each problem. Several processes may add to it."""

import json

from tests.benchmarks.trust.scoring import Problem, solve


def read(path, problems):
    """The file's lines about these problems. A line that an interruption cut short is skipped."""
    texts = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    lines = [json.loads(text) for text in texts if text.endswith("}") and '"seconds"' in text]
    found = {Problem(line["seed"], line["number"]): line for line in lines}
    return {problem: found[problem] for problem in problems if problem in found}


def run(problems, path, nuts_share):
    for problem in problems:
        line = solve(problem, nuts_share)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(line)}" if _is_cut(path) else json.dumps(line))
            file.write("\n")


def _is_cut(path):
    return path.read_bytes()[-1:] not in (b"", b"\n")

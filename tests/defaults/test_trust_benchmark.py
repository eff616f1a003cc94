"""The trust benchmark runs, resumes, and can fail a fit."""

import json

import numpy as np
import pytest

from tests.benchmarks.trust.__main__ import main
from tests.benchmarks.trust.report import judge
from tests.benchmarks.trust.scoring import SHAPES, Problem, measure


def test_it_runs_and_resumes(tmp_path, capsys):
    path = tmp_path / "lines.jsonl"
    path.write_text('{"seed": 1, "number": 0, "factors": {"size": "small"}', encoding="utf-8")
    for _ in range(2):
        main(["--seed", "1", "--problems", "1", "--nuts", "0", "--lines", str(path)])
        assert "| All | 100.0% of 1 | 0.0% of 1 |" in capsys.readouterr().out
    _, line = path.read_text(encoding="utf-8").splitlines()
    assert judge(json.loads(line))["em_covers"] > 0.7


def test_it_fails_a_poor_optimum_a_missed_truth_and_a_false_finding():
    factors, planted, _ = Problem(1, 0).plant()
    truth = planted.truth

    def line(planted, **options):
        return {"factors": factors._asdict()} | measure(planted, factors, **options)

    alike = {"y0_loc": truth["y0_loc"].mean(), "y0_scale": truth["y0_scale"].mean()}
    stuck = line(planted, init=alike | {"initial": 1 / 3, "transition": 1 / 3})
    assert not judge(stuck)["reached"] and judge(stuck)["wrong_yet_trusted"]

    good = line(planted._replace(truth=truth | {"y0_scale": 1.5 * truth["y0_scale"]}))
    assert good["em"]["covered"]["y0_scale"] == [0, 3]
    assert not judge(good)["false_alarm"]
    assert judge(good | {"em": good["em"] | {"notes": ["duplicate"]}})["false_alarm"]
    assert judge(good | {"above_truth": -5})["wrong"]
    assert judge(good | {"above_optimum": 100})["wrong"]


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("number", range(len(SHAPES) // 2))
def test_every_model_plants_values_that_it_accepts(number):
    model, data, truth, _ = Problem(0, number).plant()[1]
    assert np.isfinite(model.with_params(data, **truth).score())


@pytest.mark.slow
def test_the_command_runs_in_two_processes(python):
    options = ["--seed", 1, "--problems", 2, "--processes", 2, "--nuts", 0]
    assert "| All | 100.0% of 2 |" in python("-m", "tests.benchmarks.trust", *options)

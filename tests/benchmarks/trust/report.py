"""Judge the recorded problems, and tabulate them.

A default fit has **reached** the optimum if its objective is no more than 1 below that of EM from
the true values. An error is a miss.

It is **wrong** if any of these holds, and otherwise **right**:

- It has not reached the optimum.
- Its log-likelihood is more than 1 below that of the true values, so its prior has overruled the
  data.
- The data has no outliers, and it beats that optimum by more than chance allows (half the 99.99%
  point of chi-squared, with a degree of freedom for each parameter). It has then found a spike.

A finding is **false** if the planted data contradicts it. That is judged where the data follows
the model exactly: there any note is false, except those that describe the likelihood and not the
data, and except `empty` and `duplicate` where labels were planted close or rare. A serious finding
on a right fit always counts against it, even if the data was damaged.

**Coverage** is the share of a problem's 89% intervals that hold the truth, averaged over the
problems whose data follows the model exactly. For EM it leaves out fits that warn, by a serious
finding or by one of the notes that say not to rely on the intervals. For NUTS it leaves out none.
"""

import numpy as np
import pandas as pd
from scipy.stats import chi2

from tests.benchmarks.trust.factors import Factors

ABOUT_INTERVALS = {"rough_intervals", "modes", "boundary"}
ABOUT_LIKELIHOOD = ABOUT_INTERVALS | {"label_switching", "tree_depth"}
COLUMNS = {
    "reached": "Reach the optimum",
    "wrong": "Wrong",
    "wrong_yet_trusted": "Wrong yet trustworthy",
    "false_alarm": "Right, with a serious or false finding",
    "em_warns": "EM warns",
    "em_covers": "EM covers, unwarned",
    "em_covers_warned": "EM covers, warned",
    "nuts_warns": "NUTS warns",
    "nuts_covers": "NUTS covers",
}


def _share(covered):
    hits, total = np.sum(list(covered.values()), 0)
    return hits / total


def false_notes(notes, factors):
    if not factors.is_exact:
        return set()
    blurred = factors.separation == "close" or factors.imbalance == "rare"
    return set(notes) - ABOUT_LIKELIHOOD - ({"empty", "duplicate"} if blurred else set())


def judge(line):
    """The `COLUMNS` that apply to one line."""
    if "error" in line:
        return {"reached": False, "wrong": True, "wrong_yet_trusted": False}
    factors, em, gain = Factors(**line["factors"]), line["em"], line["above_optimum"]
    is_spike = factors.outliers == "none" and gain > chi2.isf(1e-4, line["n_parameters"]) / 2
    wrong = not (gain >= -1 and line["above_truth"] >= -1) or bool(is_spike)
    verdict = {"reached": gain >= -1, "wrong": wrong}
    verdict["wrong_yet_trusted"] = wrong and not em["serious"]
    if not wrong:
        verdict["false_alarm"] = bool(em["serious"] or false_notes(em["notes"], factors))
    if em["covered"]:
        warns = bool(em["serious"] or ABOUT_INTERVALS & set(em["notes"]))
        verdict["em_warns"] = warns
        verdict["em_covers_warned" if warns else "em_covers"] = _share(em["covered"])
    if nuts := line.get("nuts"):
        verdict |= {"nuts_warns": bool(nuts["serious"]), "nuts_covers": _share(nuts["covered"])}
    return verdict


def _row(name, verdicts):
    cells = [
        f"{column.mean():.1%} of {column.count()}" if column.count() else ""
        for _, column in verdicts.items()
    ]
    return f"| {name} | {' | '.join(cells)} |"


def report(lines):
    """Markdown: the rates overall, by model and by factor, and the problems that failed."""
    lines = sorted(lines, key=lambda line: line["number"])
    verdicts = pd.DataFrame(map(judge, lines), columns=list(COLUMNS), dtype=float)
    groups = pd.DataFrame([{"model": line["model"]} | line["factors"] for line in lines])
    rows = [f"| Problems | {' | '.join(COLUMNS.values())} |", "|---" * (len(COLUMNS) + 1) + "|"]
    rows.append(_row("All", verdicts))
    for factor, levels in groups.items():
        for level, own in verdicts.groupby(levels, sort=False):
            rows.append(_row(level if factor == "model" else f"{factor}: {level}", own))
    rows.append("")
    for column in ("wrong", "wrong_yet_trusted", "false_alarm", "nuts_warns"):
        numbers = [lines[i]["number"] for i in np.flatnonzero(verdicts[column] == 1)]
        rows.append(f"- {COLUMNS[column]}: {numbers}")
    rows += [f"- Problem {line['number']}: {line['error']}" for line in lines if "error" in line]
    rows.append(f"- Time in all processes: {sum(line['seconds'] for line in lines):.0f} s")
    return "\n".join(rows)

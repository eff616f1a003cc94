"""What each notebook's text claims, checked against the variables that running it leaves.

A function has its notebook's name, and its arguments are the notebook's variables. It maps words
that are quoted from the text to whether they are true.
"""

import inspect
import json

import numpy as np
from scipy import stats


def judge(stem, variables):
    """The verdicts on one notebook, as JSON."""
    claims = globals()[stem.split("_", 1)[1]]
    verdicts = claims(*(variables[name] for name in inspect.signature(claims).parameters))
    return json.dumps({words: bool(np.all(holds)) for words, holds in verdicts.items()})


def near(value, target, tolerance):
    return bool(np.all(np.abs(np.asarray(value, float) - target) <= tolerance))


def dishonest_casino(
    casino, rolls, enumerated, best, working, trellis, learnt, swaps, fits, month, month_dice
):
    truth = np.array([0.05, 0.1, 0.5])
    night, long = learnt.loc["300 rolls"], learnt.loc["10,000 rolls"]
    vague, informed = swaps.loc["any swaps"], swaps.loc["rare swaps"]
    true, found = (
        (fit.decode(month, "posterior") == month_dice).mean()
        for fit in (casino, fits["10,000 rolls"])
    )
    moves, six = casino.values["transition"], casino.values["roll_probs"][1, 5]
    last_nodes = trellis.collections[-1].get_sizes()[-2:]
    return {
        "sum over all 2³⁰⁰ sequences": len(rolls) == 300
        and near(enumerated, casino.score(rolls), 0.01),
        "keep one log-probability per die": near(best, working.trellis.to_numpy()[3], 1e-6),
        "Starting from the larger last node": last_nodes.argmax()
        == trellis.lines[0].get_ydata()[-1],
        "The true values are 0.05, 0.1 and 0.5": near([moves[0, 1], moves[1, 0], six], truth, 1e-9),
        "the chances of a swap vague": (night["eti89_ub"] - night["eti89_lb"])[:2] > 0.2,
        "estimates over twice the truth": (night["estimate"] > 2 * truth)[:2],
        "a month pins them down": near(long, truth[:, None], 0.06),
        "move towards the truth": abs(informed["mean"] - truth[:2])
        < abs(vague["mean"] - truth[:2]),
        "their intervals narrow": informed["eti89_ub"] - informed["eti89_lb"]
        < vague["eti89_ub"] - vague["eti89_lb"],
        "as often as the true ones do": near(found, true, 0.005),
        "about one roll in five is misjudged": near(true, 0.8, 0.02),
    }


def covariate_panel(men, observed, by_prior, by_posterior, posterior, white, comparison, sizes):
    jobs = posterior.params["job_probs"].to_pandas()
    white_collar = ["Clerical", "Managers", "Professional", "Sales", "Service"]
    slopes = posterior.summary("transition_coef")
    gap = comparison.loc["none"]
    return {
        "545 young American men": men["nr"].nunique() == 545,
        "each year from 1980 to 1987": men["year"] == np.tile(np.arange(1980, 1988), 545),
        "two states for nine titles": jobs.shape == (2, 9),
        "about twice as many changes": near(by_prior.mean() / observed, 2, 0.2),
        "far more often than two broad states can explain": by_posterior.min() > observed + 0.2,
        "blue- and white-collar work": near(
            jobs.loc[[white, 1 - white], white_collar].sum(axis=1), [1, 0], 0.15
        ),
        "into white-collar work faster": slopes["eti89_lb"][
            f"transition_coef[{1 - white}, school, {white}]"
        ]
        > 0,
        "leave it more slowly": slopes["eti89_ub"][f"transition_coef[{white}, school, {1 - white}]"]
        < 0,
        "about four standard errors": near(-gap["elpd_diff"] / gap["dse"], 4, 0.5),
        "two states are a coarse summary": sizes.table.index[-1] == "2 states",
    }


def four_engines(waits, nuts, em, svi, few, with_many, with_few):
    rare = "transition[short, short]"
    agreed = with_many.loc[with_many.index.str.contains(r"waiting|\[long, short")]
    ratios = with_few.filter(like="waiting", axis=0).xs("sd ratio", axis=1, level=1)
    short, long = few[0].draws["waiting_loc"].reshape(-1, 2).T
    in_tail = short > np.quantile(short, 0.9)
    spread = few[0].draws["waiting_scale"].reshape(-1, 2).sum(1)
    return {
        "With 299 eruptions": len(waits) == 299,
        "a long wait follows a long one agree": near(agreed, [0, 1, 0, 1], [0.35, 0.12] * 2),
        "almost never followed by another": nuts.summary()["mean"][rare] < 0.03,
        "is under half the mean": em.summary()["estimate"][rare] < nuts.summary()["mean"][rare] / 2,
        "Laplace's density is too narrow there": with_many["Laplace", "sd ratio"][rare] < 0.75,
        "SVI finds the mean": near(with_many["SVI", "shift in sds"][rare], 0, 0.15),
        "draws in which the two states overlap": np.median(((long - short) / spread)[in_tail]) < 1,
        "too sure of the means and spreads": ratios < 0.95,
        "average under half of NUTS's": ratios["Laplace"].mean() < 0.5,
        "Both pass": [fit.report.pareto_k < 0.7 for fit in (svi, few[2])],
    }


def labels_and_modes(fit, as_sampled, own, means, three, torn, cured, honest, fooled):
    traces = np.array([line.get_ydata() for line in as_sampled.lines[:2]])
    is_swapped = (traces[0] > traces[1]).reshape(4, -1)
    gaps = {name: np.ptp(means.loc[name, "mean"]) for name in own}
    # The narrow component holds the outer group that the middle one has not joined.
    narrow = torn.draws["covariance"].argmin(-1, keepdims=True)
    is_right = np.take_along_axis(torn.draws["loc"][..., 0], narrow, -1)[..., 0] > 0
    return {
        "change places several times within a chain": np.diff(is_swapped).sum(1) >= 3,
        "both components between the groups": near(traces.mean(1), 0, 0.6),
        "near the true ones": near(fit.values["loc"].ravel(), [-1.3, 1.3], 0.3),
        "barely show that there are two groups": "near duplicates" in str(fit.diagnose()),
        "finds that symmetry for itself": set(own["mixture"].label_axes[0])
        == {"loc", "scale", "weights"},
        "has no labels to align": not own["left_and_right"].label_axes,
        "its chains agree": means["r_hat"]["left_and_right"] < 1.01,
        "pushed the means apart": gaps["left_and_right"] > gaps["mixture"] + 0.15,
        "none leaves the mode in which it began": is_right == is_right[:, :1],
        "The data is symmetric": near(np.sort(three), np.sort(-three), 1e-12),
        "starts chains in each": 0 < is_right.mean() < 1,
        "R-hat fails as it should": torn.summary()["r_hat"].max() > 1.5,
        "the cure is a third component": cured.trustworthy,
        "leaves R-hat near 1": fit.summary("loc")["r_hat"] < 1.02,
        "names them with their shares of the mass": "50% of the mass" in str(torn.diagnose()),
        "cover as they claim": not honest.failures
        and near(honest.summary()["coverage_90"], 0.9, 0.08),
        "cover only about half the time": near(fooled.summary()["coverage_90"][:-1], 0.5, 0.12),
    }


def deep_mixtures(olive, acids, deep, scores, found, climbs):
    held_out, by_area = scores["held-out log density"], found.droplevel("region")
    clusters = by_area.T.groupby(lambda path: path[0]).sum().idxmax()
    region = olive.groupby("area")["region"].first()
    lengths = np.array([len(line.get_ydata()) for line in climbs.lines])
    ends = np.array([line.get_ydata()[-1] for line in climbs.lines])
    is_short = lengths < lengths.max() / 10

    def is_picked_out(area):
        path = by_area.loc[area].idxmax()
        return by_area.loc[area, path] > 0.75 * max(by_area[path].sum(), by_area.loc[area].sum())

    return {
        "572 Italian olive oils were measured for eight fatty acids": acids.shape == (572, 8),
        "three regions and nine areas": (region.nunique(), len(region)) == (3, 9),
        "45 parameters each": np.diff(scores["parameters"][:2]) == 3 * 45,
        "Few oils are in any doubt": (deep.predict_proba().max(axis=1) < 0.9).sum() < 15,
        "Most climbs are short": is_short.mean() > 0.5,
        "ended at different heights": np.ptp(ends[~is_short]) > 3,
        "about as well as a plain mixture with three": near(
            held_out["deep, 3 over 2"], held_out["plain, 3"], 0.2
        ),
        "better than one layer of factors": held_out["deep, 3 over 2"] > held_out["factors, 3"],
        "both of those recover exactly": scores["ARI, region"][["plain, 3", "factors, 3"]] == 1,
        "keeps the South together": clusters[region == "Southern Italy"].nunique() == 1,
        "splits the North": clusters[region == "Northern Italy"].nunique() == 2,
        "puts West Liguria with Sardinia": clusters[region == "Sardinia"]
        == clusters["West-Liguria"],
        "Umbria and most of South Apulia": is_picked_out("Umbria")
        and is_picked_out("South-Apulia"),
        "predict best and match the areas best": held_out.idxmax()
        == scores["ARI, area"].idxmax()
        == "plain, 6",
    }


def supervised_topics(counts, main, toy, fit, stability, scores, y, held):
    war = toy[["war", "peace", "military", "defense"]].sum(axis=1).unstack()
    error = y["year"][held].std(ddof=0) * np.sqrt(1 - scores["R² year"]["supervised"])
    years, party = fit.values["coef"][:, 0], fit.summary("coef").filter(like="republican", axis=0)
    supervised, two_step = scores.iloc[0], scores.iloc[1]
    return {
        "eight words, in forty passages": counts.shape == (40, 8),
        "one topic is about war and the other about money": (war.max(axis=1) > 0.7)
        & (war.min(axis=1) < 0.3),
        "the proportions follow the prior": main["alpha 0.5"] > main["alpha 5"] + 0.15,
        "only a few of these words": np.median(counts.sum(1)) < 10,
        "so it is Bernoulli": fit.families.tolist() == ["normal", "bernoulli"],
        "the years can lie outside the period": years.min() < 1945 or years.max() > y["year"].max(),
        "Most topics are missed by at least one other start": stability["recurrence"].median() < 1,
        "by several posterior sds": stability["coef_shift"].median() > 3,
        "always guessing Democrat gets 69%": near(y["republican"][held].mean(), 0.31, 0.005),
        "a typical error of about a dozen years": near(error, 12, 1.5),
        "do a little better": 0 < supervised["R² year"] - two_step["R² year"] < 0.1,
        "almost no cost in perplexity": supervised["perplexity"] < 1.02 * two_step["perplexity"],
        "several coefficients look decisive": (abs(party["mean"]) > 3 * party["sd"]).sum() >= 3,
        "the AUC is only about 0.6": near(scores["AUC party"], 0.6, 0.05),
    }


def your_own_program(signal, fit, level, comparison, gaps):
    gap, path = fit.summary().loc["gap"], np.asarray(fit.decode())
    return {
        "holds the true 0.8": gap["eti89_lb"] < 0.8 < gap["eti89_ub"],
        "It is wide": gap["eti89_ub"] - gap["eti89_lb"] > 0.5,
        "the hundred or so switches": near(np.count_nonzero(np.diff(path)), 100, 25),
        "the 1,500 readings": len(signal) == 1500,
        "fits far worse": comparison["bic"]["no drift"] > comparison["bic"]["drift"] + 500,
        "halves the estimated attempt rate": near(
            level.values["attempts"] / fit.values["attempts"], 0.5, 0.1
        ),
        "Nothing ties the program": near(gaps.mean(), gap["mean"], gap["sd"] / 3),
    }


def economic_regimes(quarters, chosen, fit, regime, calm, autocorrelations, table):
    bic, stays = chosen.table["bic"], table.filter(like="Mean stay", axis=0)
    sure = calm["filtered"]["1984":]
    lags, values = autocorrelations.lines[0].get_data()
    return {
        "1947Q2 to 2004Q4": quarters.index[[0, -1]].astype(str) == ["1947Q2", "2004Q4"],
        "by over 30 in BIC": bic["nothing"] - bic["volatility"] > 30,
        "alone or as an addition": bic["mean"] > bic["nothing"] and bic["both"] > bic["volatility"],
        "switches once, in the second quarter of 1984": regime
        == np.where(regime.index < "1984Q2", "volatile", "calm"),
        "passes 0.9 only in 1986": sure.index[sure > 0.9][0].year == 1986,
        "close to normal": stats.kstest(fit.residuals()["growth"].dropna(), "norm").pvalue > 0.2,
        "at lag 2, is well outside its band": lags[abs(values).argmax()] == 2
        and values[1] > 1.4 * autocorrelations.patches[1].get_height() / 2,
        "a little under half their size": 0.4
        < table["estimate"]["Ratio of the sds, calm to volatile"]
        < 0.5,
        "a factor of over twenty": stays["upper"] / stays["lower"] > 20,
    }


def irregular_visits(ends, pairs, fit, kaplan_meier, drug, age, dead):
    deaths, years = fit.values["rate"][:3, 3], np.linspace(0.5, 12, 24)
    expected = fit.occupancy(years)["estimate"].xs("dead", level="state")
    return {
        "312 patients": len(ends) == 312,
        "Four times a normal reading is followed by a high one": pairs.loc["normal", "high"] == 4,
        "about six years, and raised bilirubin about two": near(
            fit.dwell_times()["estimate"][:2], [6, 2], 0.3
        ),
        "over ten times that in either other state": deaths[2] > 10 * deaths[:2],
        "within about five percentage points": near(expected, kaplan_meier.evaluate(years), 0.055),
        "about one in eight with normal bilirubin": near(dead["estimate"]["normal"], 1 / 8, 0.015),
        "over 60% with high": 0.6 < dead["estimate"]["high"] < 0.7,
        "all three of its intervals include 1": (drug["lower"] < 1) & (drug["upper"] > 1),
        "wide enough to hide a useful one": drug["lower"].min() < 0.65,
        "Age matters at the last step": (age["lower"] > 1) == [False, False, True],
        "raise the death rate by about half": near(age["estimate"]["high to dead"], 1.5, 0.1),
        "The 29 patients who had a transplant": (ends["status"] == 1).sum() == 29,
    }


def survey_classes(people, items, sizes, three, residuals, shift, shares, odds):
    yes = three.profiles()["estimate"].droplevel("level").unstack().loc[items]
    bic, large = sizes["bic"], residuals[residuals > 8]
    return {
        "the surveys of 2010 to 2018": people["year"].agg(["min", "max"]) == [2010, 2018],
        "lowers BIC by over 2,000": bic[2] - bic[3] > 2000,
        "by about 40 more": near(bic[3] - bic[4], 40, 5),
        "only about 1% of the people": near(sizes["smallest class"][4], 0.01, 0.005),
        "prefers three": sizes["icl"].idxmin() == 3,
        "Class 0 mostly says no": yes[0] < 0.5,
        "class 2 nearly always says yes": yes[2] > 0.94,
        "and no to the three social ones": near(yes[1], [1, 1, 1, 0, 0, 0], 0.25),
        "Two of the fifteen pairs are well above 4": (len(large), len(residuals)) == (2, 15),
        "both involve *wants no more*": ["wants no more" in pair for pair in large.index],
        "have kept their meaning": shift < 0.02,
        "About 18% are opposed in most circumstances, 44% are supportive in all, and for 38%": near(
            shares["estimate"], [0.18, 0.38, 0.44], 0.005
        ),
        "by about a quarter": near(odds["estimate"][2, "educ"], 1.25, 0.03),
        "women are likelier than men": odds["lower"].xs("sex[T.Male]", level="term") > 1,
    }

"""Compare fits of the same data, and choose among models."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, FitWarning, listed, require_known, warn
from ppl_models.core.parameters import collapsed
from ppl_models.execution.parts import is_dask
from ppl_models.inference.engines import require_method
from ppl_models.results.checks import common_unit
from ppl_models.results.display import table_html
from ppl_models.results.findings import as_html
from ppl_models.results.fit import Fit
from ppl_models.results.plots import plot_selection
from ppl_models.results.protocol import Reportable
from ppl_models.tables import containers
from ppl_models.workflow.curves import is_grid, plot_curves
from ppl_models.workflow.model import Model

CRITERIA = ("aic", "bic", "icl", "elpd")


def compare(fits: Mapping[Hashable, Fit[Any]], criterion: str | None = None) -> pd.DataFrame:
    """Rank fits of the same data, best first.

    Parameters
    ----------
    fits : dict
        Fits by name.
    criterion : {"aic", "bic", "icl", "elpd"}, optional
        The default is ``"elpd"`` (ArviZ's table, from each fit's `loo`) when every fit is a
        posterior, and otherwise ``"bic"``, in a table that has AIC and ICL too. There a fit
        whose variance has collapsed onto tied values comes last.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> y = ppl.datasets.simulate_panel(seed=1).data["rt"]
    >>> ppl.compare({k: ppl.HMM(k, "normal").fit(y) for k in (1, 2)}).index.tolist()
    [2, 1]
    """
    if (
        not isinstance(fits, Mapping)
        or not fits
        or not all(isinstance(fit, Fit) for fit in fits.values())
    ):
        raise DataError(
            "compare takes a dict of fits by name, as in {'two': fit_2, 'three': fit_3}."
        )
    criterion = criterion or (
        "elpd" if all(fit.draws is not None for fit in fits.values()) else "bic"
    )
    require_known("criterion", criterion, CRITERIA)
    _require_same_data({name: fit.problem for name, fit in fits.items()})
    trusted = _trusted(fits)
    if criterion == "elpd":
        import arviz as az

        unit = common_unit(fit.problem.checks().unit for fit in fits.values())
        scores = {name: fit.loo(unit=unit) for name, fit in fits.items()}
        if len({score.n_data_points for score in scores.values()}) > 1:
            raise DataError(
                "The fits divide the data into different sequences. Compare them by 'bic', or by "
                "loo(unit='step')."
            )
        table = pd.DataFrame(az.compare(scores, round_to="none"))
    else:
        names = ["log_likelihood", "n_parameters", *CRITERIA[:3]]
        table = pd.DataFrame(
            [[getattr(fit, name) for name in names] for fit in fits.values()], trusted.index, names
        )
        if table[criterion].isna().any():
            raise DataError(
                f"Some of these fits have no {criterion.upper()}. Compare them by 'bic'."
            )
        # A spike makes the likelihood as large as its floor allows, so such fits go last.
        spiked = [bool(collapsed(fit.problem.parameters, fit.values)) for fit in fits.values()]
        table = table.iloc[np.lexsort((table[criterion], spiked))]
        table[f"{criterion}_diff"] = table[criterion] - table[criterion].iloc[0]
    return table.assign(trustworthy=trusted)


def _trusted(fits: Mapping[Hashable, Fit[Any]]) -> pd.Series:
    """Whether each fit is trustworthy, with one warning for those that are not."""
    trusted = pd.Series({name: fit.trustworthy for name, fit in fits.items()})
    if not trusted.all():
        warn(
            f"The fits {listed(trusted.index[~trusted])} should not be trusted, so neither should "
            "their ranks. See their diagnose()."
        )
    return trusted


def _require_same_data(problems: Mapping[Hashable, Reportable]) -> None:
    (first, reference), *others = problems.items()
    for name, problem in others:
        if not (problem.has_data_of(reference) or reference.has_data_of(problem)):
            raise DataError(
                f"{first!r} and {name!r} describe different data ({reference.n_observations} and "
                f"{problem.n_observations} observations), so their likelihoods cannot be "
                "compared. Use the same rows and observed columns, all as counts or all as "
                "measurements."
            )


class Selection(NamedTuple):
    """The best fit, the table of `compare`, and every fit by name."""

    best: Any
    table: pd.DataFrame
    fits: dict[Hashable, Any]

    def plot(self, *, ax: Any = None) -> Any:
        """Each model's distance from the best, with a standard error for ELPD. Returns the axes.

        Mixtures of several structures and sizes get a curve for each structure instead.
        """
        places = [self.fits[name].model.kind_and_size for name in self.table.index]
        if is_grid(places):
            return plot_curves(self.table, places, ax)
        return plot_selection(self.table, ax)

    def __repr__(self) -> str:
        return f"Best: {self.best.problem.title}\n{self.table}"

    def _repr_html_(self) -> str:
        return f"<p>Best: {as_html(self.best.problem.title)}</p>{table_html(self.table)}"


def _by_name(models: object) -> Mapping[Hashable, Model[Any]]:
    """The models of `select` under their given names, or else under their titles."""
    given = models.values() if isinstance(models, Mapping) else models
    candidates: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(model, Model) for model in candidates):
        raise DataError(
            "select takes a list or dict of models, as in [ppl.HMM(k, 'normal') for k in (2, 3)]. "
            "To rank fits that you already have, use compare."
        )
    if not candidates:
        raise DataError("select needs at least one model.")
    if isinstance(models, Mapping):
        return models
    titles = [model.title for model in candidates]
    return {
        title if titles.count(title) == 1 else f"{i}: {title}": model
        for i, (title, model) in enumerate(zip(titles, candidates, strict=True))
    }


def select(
    models: Sequence[Model[Any]] | Mapping[Hashable, Model[Any]],
    data: Any,
    criterion: str | None = None,
    **options: Any,
) -> Selection:
    """Fit each model to ``data`` with the same ``options``, and rank them as `compare` does.

    Topic models in memory are ranked by ``"perplexity"`` unless another ``criterion`` is given:
    each is also fitted without some documents, and scored on those.

    Parameters
    ----------
    models : list or dict
        The models, or a dict of them by name. Those in a list are named by their calls.
    data
    criterion : {"aic", "bic", "icl", "elpd", "perplexity"}, optional
    **options
        Passed to each model's ``fit``.

    Returns
    -------
    Selection
        The ``best`` fit, the ``table`` of `compare`, and all the ``fits`` by name.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> y = ppl.datasets.simulate_panel(seed=1).data["rt"]
    >>> ppl.select([ppl.HMM(k, "normal") for k in (1, 2)], y).best.model.n_states
    2
    """
    models = _by_name(models)
    if data is None:
        raise DataError("select needs data.")
    if options.pop("by", None) is not None:
        raise DataError(
            "select ranks models on one data set, so it does not take by=. To choose for each "
            "key, write {key: ppl.select(models, rows) for key, rows in data.groupby(column)}."
        )
    require_method(options.get("method", "em"))
    if (order_by := options.pop("order_by", None)) is not None:
        models = {name: model.ordered_by(order_by) for name, model in models.items()}
    data = containers.to_pandas(data)
    first = next(iter(models.values()))
    own_criteria = () if is_dask(data) else first.criteria
    if criterion is not None:
        require_known("criterion", criterion, (*own_criteria, *CRITERIA))
    defaults: dict[str, Any] = {"method": "em", "seed": 0, "progress": None}
    settings = {name: dict(defaults, **options) for name in models}
    problems, problem = {}, None
    for name, own in settings.items():
        problems[name] = problem = models[name].problem(data, own["method"], own, problem)
    _require_same_data(problems)
    fits: dict[Hashable, Any] = {}
    with warnings.catch_warnings():
        # `compare` warns once, with the names.
        warnings.simplefilter("ignore", FitWarning)
        for family in dict.fromkeys(type(model) for model in models.values()):
            same_family = {
                name: problems[name] for name, model in models.items() if type(model) is family
            }
            fits |= family.fit_together(same_family, criterion, settings[next(iter(same_family))])
        fits = {
            name: fits.get(name) or model.fit_bound(problems[name], **settings[name])
            for name, model in models.items()
        }
    if own_criteria and criterion in (None, *own_criteria):
        table = first.ranked(fits, next(iter(settings.values()))).assign(trustworthy=_trusted(fits))
    else:
        table = compare(fits, criterion)
    return Selection(fits[table.index[0]], table, fits)

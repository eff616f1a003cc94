"""`infer`, and the forms of `load` and `calibrate` that also take a user's program."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, listed, require_count, require_known
from ppl_models.core.parameters import Values
from ppl_models.inference import engines
from ppl_models.programs import densities
from ppl_models.programs.fit import ProgramFit
from ppl_models.programs.problem import ProgramProblem
from ppl_models.programs.saved import SavedProgram
from ppl_models.results import storage
from ppl_models.results.keyed_storage import KeyedResults
from ppl_models.workflow import calibration
from ppl_models.workflow.calibration import Calibration
from ppl_models.workflow.fits import Fits
from ppl_models.workflow.model import Model


def _problem(
    program: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], method: str
) -> tuple[ProgramProblem, dict[str, Any]]:
    """The program with its own keywords, and the keywords that are the engine's options."""
    own = inspect.signature(program).parameters if callable(program) else {}
    # A program may have its own argument by either of these names.
    theirs = {"device"} & set(own)
    if "labels" in own and not _names_axes(keywords.get("labels")):
        theirs.add("labels")
    ours = {*engines.options_of(method), "labels"} - theirs
    options = {name: value for name, value in keywords.items() if name in ours}
    kwargs = {name: value for name, value in keywords.items() if name not in ours}
    problem = ProgramProblem(program, args, kwargs, options.pop("labels", None))
    if not problem.bound.size:
        raise DataError("Nothing is left to estimate: the program has no continuous latent site.")
    return problem, options


def _names_axes(labels: object) -> bool:
    sets = labels if isinstance(labels, list) else [labels]
    return bool(sets) and all(
        isinstance(one, Mapping) and all(isinstance(axes, int | tuple) for axes in one.values())
        for one in sets
    )


def infer(
    program: Callable[..., Any],
    *args: Any,
    method: str = "nuts",
    seed: int | None = 0,
    progress: bool | None = None,
    **kwargs: Any,
) -> ProgramFit:
    """Fit your own NumPyro program by ``"map"``, ``"svi"`` or ``"nuts"``, in float64.

    Discrete sites that are marked for enumeration are summed out, in plates and under ``scan``,
    and their labels are aligned. The search for modes, the metric and the result are those of
    ``model.fit``.

    Parameters
    ----------
    program, args, kwargs
        Keywords that name an option of the engine go to it, and the others go with ``args`` to
        the program.
    labels : dict, optional
        ``{site: axis or axes}`` that carry the label, or a list of those for several sets of
        labels. By default they are found, and ``{}`` aligns nothing. Either way, a permutation is
        used only if it leaves the density unchanged.

    Examples
    --------
    >>> import numpy as np, numpyro, numpyro.distributions as dist, ppl_models as ppl
    >>> def program(y):
    ...     loc = numpyro.sample("loc", dist.Normal(0, 10))
    ...     numpyro.sample("y", dist.Normal(loc, 1), obs=y)
    >>> fit = ppl.infer(program, np.array([1.0, 2.0, 3.0]), method="map")
    >>> round(float(fit.params["loc"]), 2)
    1.99
    """
    problem, options = _problem(program, args, kwargs, method)
    if problem.label_axes is not None:
        # A mistake in labels= is refused before the search.
        _ = problem.labels.symmetries
    fit = ProgramFit(problem, *engines.run(problem, method, seed, progress, **options))
    fit.announce()
    return fit


def load(
    path: str | os.PathLike[str],
    *args: Any,
    program: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Read the fit, or the fits by key, that ``save`` wrote. Nothing in the file is run.

    A fit from `infer` has its draws and diagnostics, and with its ``program`` everything else.
    ``args`` and ``kwargs`` are the program's, and are needed only if the file could not hold them.

    Examples
    --------
    >>> import tempfile, ppl_models as ppl
    >>> fit = ppl.HMM(2, "normal").fit([0.1, -0.3, 0.2, 4.1, 3.8, 4.4, 0.0, 0.4])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(f"{folder}/fit.nc")
    ...     ppl.load(f"{folder}/fit.nc").params.equals(fit.params)
    True
    """
    fit = storage.load(path)
    fit = Fits(*fit) if isinstance(fit, KeyedResults) else fit
    if program is None:
        if args or kwargs:
            raise DataError("load takes further arguments only for a program=.")
        return fit
    if isinstance(fit, Fits) or not isinstance(fit.problem, SavedProgram):
        raise DataError("This file holds one of the library's models. Load it without program=.")
    return replace(fit, problem=fit.problem.restored(program, (args, kwargs), fit.values))


def calibrate(
    model: Model[Any] | Callable[..., Any],
    data: Any = None,
    method: str = "nuts",
    *,
    replicates: int = 200,
    simulate: Callable[[Any, int], Any] | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    **options: Any,
) -> Calibration:
    """Draw parameters from the prior, simulate data, fit it, and rank the truth among the draws.

    Parameters
    ----------
    model, data
        One of the library's models, or your own program. ``data`` gives the shape and covariates
        of every replicate, and scales the weak priors once for all of them. The replicates
        therefore share one compilation. A program takes it as its argument, or a tuple as its
        arguments, and its observed sites are simulated.
    method, options
        As for ``model.fit`` or `infer`. Point engines are judged by their Laplace draws.
    simulate : callable, optional
        ``simulate(truth, seed)`` makes one data set from ``truth``, a fit with known parameters.
        The default is ``truth.simulate(seed=seed)``; pass another to test a misspecified model.
        For a program it returns the values of observed sites, by name.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> y = ppl.datasets.simulate_panel(n_subjects=1).data["rt"]
    >>> result = ppl.calibrate(ppl.HMM(1, "normal"), y, "em", replicates=20)
    >>> result.pit.columns.tolist()
    ['y_loc[0]', 'y_scale[0]', 'log_likelihood']
    """
    require_count("replicates", replicates, 2)
    rng = engines.random_state(seed)
    if isinstance(model, Model):
        study = calibration.study_of(model, data, replicates, simulate, rng)
    else:
        args = data if type(data) is tuple else () if data is None else (data,)
        problem, options = _problem(model, args, options, method)
        study = _study_of(problem, replicates, simulate, rng)
    return calibration.rank_truths(study, method, rng, progress, options)


def _study_of(
    template: ProgramProblem,
    replicates: int,
    simulate: Callable[[Any, int], Values] | None,
    rng: np.random.Generator,
) -> calibration.Study:
    bound = template.bound
    if improper := densities.improper_sites(bound.program):
        raise DataError(f"Calibration draws from the priors, and {listed(improper)} has no draws.")
    if not bound.observed:
        raise DataError("The program has no observed site to simulate. Pass it some data.")
    truths = bound.constrain(
        bound.over(densities.prior_vector, rng.integers(2**31, size=replicates))
    )

    def replicate(truth: Values, seed: int) -> ProgramProblem:
        drawn = bound.at(densities.replicates, (bound.latent(truth), np.int64(seed)), True)
        given = simulate(ProgramFit(template, truth), seed) if simulate else {}
        for name in given:
            require_known("observed site", name, drawn)
        observations = {
            name: np.broadcast_to(given.get(name, drawn[name]), own.values.shape).astype(
                own.values.dtype
            )
            for name, own in bound.observed.items()
        }
        return template.observing(observations)

    varies = {name: np.ones(value.shape[1:], bool) for name, value in bound.latent(truths).items()}
    return calibration.Study(truths, varies, template.layout, replicate, ProgramFit)

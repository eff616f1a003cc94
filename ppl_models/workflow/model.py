"""What every model offers."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ppl_models.core.codec import arguments
from ppl_models.core.errors import DataError, require_count, require_known, require_room
from ppl_models.core.frozen import Fields, Frozen
from ppl_models.core.limits import MAX_PRIOR_ENTRIES
from ppl_models.core.parameters import Values, n_free
from ppl_models.core.parameters.priors import describe_distribution
from ppl_models.core.parameters.specification import check_priors
from ppl_models.execution import hardware
from ppl_models.execution.mapping import over_draws
from ppl_models.execution.parts import is_dask
from ppl_models.execution.runtime import scope
from ppl_models.inference import engines
from ppl_models.inference.alignment import in_order
from ppl_models.inference.laplace import require_proper
from ppl_models.inference.ordering import OrderBy, require_entry
from ppl_models.inference.protocol import Outcome
from ppl_models.inference.target import ProgramData
from ppl_models.results.bound import BoundModel
from ppl_models.results.display import Card
from ppl_models.results.fit import Fit
from ppl_models.results.partitioned import Partitioned
from ppl_models.tables import containers
from ppl_models.tables.keys import Key, Share, shares_of
from ppl_models.workflow import dask_keys, keys, keywords
from ppl_models.workflow.fits import Fits

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def prior_draws(problem: BoundModel, count: int, rng: np.random.Generator, purpose: str) -> Values:
    """Draw ``count`` sets of parameters from the priors. An error names the ``purpose``."""
    require_proper(problem, purpose)
    size = int(count) * n_free(problem.parameters)
    require_room("Draws x parameters", size, MAX_PRIOR_ENTRIES, "Ask for fewer draws.")
    seeds = rng.integers(2**31, size=count)
    return over_draws(problem.draw_prior, seeds, dict(problem.parameters))


class Model[Result: Fit[Any]](Frozen, metaclass=keywords.CheckingKeywords):
    """The base of every model: a frozen dataclass with ``priors`` and ``fixed``, and no data.

    `fit` is the same for all families. It calls their `bind`, then their `configure`, and then an
    engine. Neither of the two calls back.
    """

    priors: Any
    fixed: Mapping[str, Any]
    order_by: OrderBy
    fit_class: ClassVar[type]
    # The axes that run over the labels.
    label_dims: ClassVar[tuple[str, ...]]
    # Keywords of `fit` that carry data, and so go to `bind`.
    inputs: ClassVar[tuple[str, ...]] = ()
    dask_methods: ClassVar[tuple[str, ...]] = ("em", "map")
    # Whether ``by=`` can name columns of a Dask DataFrame.
    has_keys_on_dask: ClassVar[bool] = True
    # A criterion of the family's own for `select`, which is then the default. See `ranked`.
    criteria: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        priors, fixed, kept = given.get("priors"), given.get("fixed"), super()._converted(given)
        if isinstance(priors, Mapping):
            kept["priors"] = dict(priors)
        if isinstance(fixed, Mapping | None):
            kept["fixed"] = copy.deepcopy(containers.each_to_pandas(fixed or {}))
        return kept

    def bind(self, data: Any, known: Mapping[str, Any] | None = None) -> Any:
        """The model with its data validated, and its weak priors scaled to that data."""
        raise NotImplementedError

    def rebind(self, other: Any) -> Any:
        """This model on the data of another's problem, or None if it must read the data itself."""
        return None

    @classmethod
    def fit_together(
        cls, problems: Mapping[Hashable, Any], criterion: str | None, options: Mapping[str, Any]
    ) -> dict[Hashable, Any]:
        """Fits of those of `select`'s ``problems`` that the family can search for in one go."""
        return {}

    @classmethod
    def ranked(cls, fits: Mapping[Hashable, Any], options: Mapping[str, Any]) -> "pd.DataFrame":
        """`select`'s table under the family's own criterion, for fits made with these options."""
        raise NotImplementedError

    @property
    def kind_and_size(self) -> tuple[str, int] | None:
        """The model's kind and number of labels, by which `Selection.plot` draws curves."""
        return None

    def configure(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        """The problem to run, after taking the family's own keywords out of ``options``."""
        return problem

    @property
    def _on_dask(self) -> ModuleType:
        """The family's module with ``partitions`` and ``bind``. Importing it imports Dask."""
        raise NotImplementedError

    @property
    def columns(self) -> Sequence[Hashable] | None:
        """The columns that the model reads by name, or None if it names none."""
        return None

    def partitions(self, data: Any, fitted: Any = None, **inputs: Any) -> Any:
        """The columns of a Dask DataFrame that the model reads, and the rows that stay together."""
        return self._on_dask.partitions(self, data, fitted, **inputs)

    def weak_priors(self) -> dict[str, str]:
        """Each parameter's default prior, in words."""
        raise NotImplementedError

    def _check_choices(self, names: list[str], also_fixable: Sequence[str] = ()) -> None:
        """Validate ``priors`` and ``fixed``."""
        check_priors(self.priors, names)
        if not isinstance(self.fixed, Mapping):
            raise DataError(
                "fixed must map parameter names to values, with NaN for the free entries."
            )
        for name in self.fixed:
            require_known("parameter", name, dict.fromkeys([*names, *also_fixable]))

    def prepare(self, data: Any) -> ProgramData:
        """The one argument of `program` and `enumerated_program`."""
        return self.bind(data).prepared

    def fit(
        self,
        data: Any,
        method: str = "em",
        *,
        seed: int | None = 0,
        progress: bool | None = None,
        by: Any = None,
        device: hardware.DeviceChoice = None,
        order_by: OrderBy = None,
        **options: Any,
    ) -> Any:
        """Fit the model, and warn if the result should not be trusted.

        Parameters
        ----------
        data
            In memory, or a Dask DataFrame.
        method : {"em", "map", "svi", "nuts"}
        seed : int
            One seed repeats a fit exactly.
        progress : bool, optional
            By default a bar appears in terminals and notebooks once a fit takes a second.
        by : column name or list of them, optional
            Fit one model per key, and return a mapping from key to fit. ``init`` may then be such
            a mapping too. For a topic model it names columns of ``covariates``, or holds a key for
            each document.
        device : {"cpu", "gpu"} or jax.Device, optional
            Where the engine runs. By default that is the CPU, unless the data is large enough for
            a GPU to be faster.
        order_by : optional
            What puts the labels in order, in place of the model's own ``order_by``.
        checkpoint : path, optional
            A file in which ``em``, ``map`` and ``nuts`` save their progress. After a crash, the
            same call takes up where it stopped.
        weights, labels : column name, Series or array, optional
            For a mixture: how many times each row counts; and its first-layer component, or a
            missing value where that is unknown. Labels other than ``0, 1, ...`` become the
            components' names.
        y : array or frame
            For a `SupervisedLDA`, the responses.
        covariates : frame
            For a topic model with ``prevalence=``, a row per document.
        n_starts, init
            How many starts to try, and a fit or a dict of values to start from instead. With
            ``init`` the labels keep their order, unless there is an ``order_by``. For a mixture,
            ``init`` may instead name the one kind of starting clustering:
            ``"kmeans"``, ``"random"``, ``"ward"`` or ``"mixture"``.
        stochastic : bool or int
            For a mixture, the iterations of stochastic EM before exact EM. True means 100.
        max_iter, tol
            For ``em`` and ``map``, stop when the gain still to come is below ``tol`` times the
            objective; ``tol=0`` runs exactly ``max_iter`` iterations. For ``svi``, ``tol`` is in
            posterior sds.
        accelerate, newton_steps, param_tol
            For ``em``: whether to extrapolate, the most Newton steps in an M-step, and a change in
            every parameter that is small enough to stop.
        chains, draws, warmup, target_accept, max_tree_depth
            For ``nuts``.
        guide, rank, batch_size, draws
            For ``svi``. The guides are ``"mean_field"``, ``"low_rank"`` and ``"full_rank"``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> y, labels = [5.1, 0.2, 4.8, -0.1, 5.0, 0.0], ["big", "small", None, None, None, None]
        >>> ppl.GaussianMixture(2).fit(y, labels=labels).predict([4.9, 0.3]).tolist()
        ['big', 'small']
        """
        if data is None:
            raise DataError("fit needs data. For known parameters use with_params().")
        keywords.check_method(method, self.inputs)
        if order_by is not None:
            return self.ordered_by(order_by).fit(
                data, method, seed=seed, progress=progress, by=by, device=device, **options
            )
        chosen = hardware.choose(device)
        if by is not None:
            options |= {"method": method, "seed": seed, "progress": progress}
            with scope(chosen):
                fits = self._fit_by_key(data, by, options)
            fits.announce()
            return fits
        options["device"] = device
        problem = self.problem(data, method, options)
        return self.fit_bound(problem, method, seed, progress, **options)

    @scope()
    def problem(self, data: Any, method: str, options: dict[str, Any], like: Any = None) -> Any:
        """`bind` for data in memory or on Dask, taking the `inputs` out of ``options``.

        ``like`` is another model's problem for the same data and inputs, if there is one.
        """
        inputs = self._take_inputs(options)
        if not is_dask(data):
            return self.rebind(like) or self.bind(data, **inputs)
        if method in engines.ENGINES and method not in self.dask_methods:
            raise DataError(
                f"method={method!r} cannot run on a Dask DataFrame. Use method='em', and then for "
                "a posterior fit a sample that fits in memory, with init= that fit."
            )
        # The workers lay the rows out now, in the sizes of the device that will read them.
        with scope(hardware.choose(options.get("device"))):
            return self._on_dask.bind(self, self.partitions(data, **inputs), **inputs)

    def _take_inputs(self, options: dict[str, Any]) -> dict[str, Any]:
        taken = {name: options.pop(name, None) for name in self.inputs}
        keywords.refuse_inputs(type(self).__name__, self.inputs, options)
        return {name: value for name, value in taken.items() if value is not None}

    def fit_bound(
        self,
        problem: Any,
        method: str,
        seed: int | None,
        progress: bool | None,
        device: hardware.DeviceChoice = None,
        **options: Any,
    ) -> Result:
        """Run an engine on a `problem` of this model, and wrap its outcome in a fit."""
        with scope():
            problem = self.configured(problem, method, options)
        # Samplers, minibatches and partitions make many small calls, which a GPU only slows down.
        whole_passes = method in ("em", "map") and not isinstance(problem, Partitioned)
        device = hardware.choose(device, len(problem.training_data) if whole_passes else 0)
        try:
            outcome = engines.run(problem, method, seed, progress, device=device, **options)
            fit = self.fit_of(problem, outcome)
        finally:
            problem.release()
        fit.announce()
        return fit

    def configured(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        """`configure`, with the checks that every family needs before an engine runs."""
        problem = self.configure(problem, method, options)
        if not problem.n_observations:
            raise DataError("Every observation is missing, so there is nothing to fit.")
        require_entry(self.order_by, problem.layout, self.label_dims)
        return problem

    def ordered_by(self, order_by: OrderBy) -> Self:
        """The same model, with another ``order_by``."""
        return dataclasses.replace(self, order_by=order_by)  # type: ignore[type-var]

    def fit_of(self, problem: Any, outcome: Outcome) -> Result:
        """Wrap an outcome in a fit, with its labels sorted by any ``order_by`` at the estimate."""
        if self.order_by is not None:
            with scope():
                outcome = in_order(problem.labels, outcome)
        return self.fit_class(problem, *outcome)

    def split(self, data: Any, by: Any, **inputs: Any) -> tuple[Key, dict[Hashable, Share]]:
        """The name of the keys that ``by`` gives, and each key's share of the data and inputs."""
        return by, shares_of(data, by, inputs)

    def bind_each(self, data: Any, by: Any, **inputs: Any) -> keys.KeyedProblems:
        """The model with each key's rows."""
        return keys.bind_each(self, data, by, inputs)

    def _fit_by_key(self, data: Any, by: Any, options: dict[str, Any]) -> Fits:
        inputs, data = self._take_inputs(options), containers.to_pandas(data)
        if is_dask(data):
            return Fits(by, dask_keys.fit_keys(self, data, by, inputs, **options))
        problems = self.bind_each(data, by, **inputs)
        return Fits(problems.by, keys.fit_each(self, problems, **options))

    @hardware.on_cpu()
    def with_params(self, data: Any = None, /, **values: Any) -> Result:
        """Make a fit with known parameters, for decoding, scoring and simulation.

        Parameters
        ----------
        data : optional
            Needed only where the model must learn from it how to read data, as a formula with
            factors or splines does. It then also serves as the training data.
        **values
            A value for every parameter that is not wholly fixed.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.GaussianMixture(1).with_params(loc=[[0]], covariance=[[[1]]])
        >>> round(known.score([0.0]), 3)
        -0.919
        """
        values = containers.each_to_pandas(values)
        problem = self.bind(data, values)
        return self.fit_class(problem, problem.complete_known(values))

    @scope()
    def prior_predictive(
        self, data: Any, *, draws: int = 500, seed: int | None = 0
    ) -> "xr.DataTree":
        """Simulate data from the priors, to see whether they are reasonable.

        Parameters
        ----------
        data
            Gives the shape and covariates of the simulations, and the scale of the weak priors.
        draws : int
        seed : int

        Returns
        -------
        DataTree
            The groups ``prior``, ``prior_predictive`` and ``observed_data``, for ArviZ's plots.
        """
        from ppl_models.results.groups import predictive_tree

        require_count("draws", draws)
        problem, rng = self.bind(data), engines.random_state(seed)
        sample = prior_draws(problem, draws, rng, "A prior check")
        return predictive_tree(
            problem,
            {name: value[None] for name, value in sample.items()},
            "prior",
            int(rng.integers(2**31)),
        )

    @property
    def title(self) -> str:
        """The call that makes this model, without its priors and fixed values."""
        fields = (f for f in dataclasses.fields(self) if f.name not in ("priors", "fixed"))  # type: ignore[arg-type]
        given = [(f, getattr(self, f.name)) for f in sorted(fields, key=lambda f: bool(f.kw_only))]
        parts = (
            repr(value) if f.default is dataclasses.MISSING else f"{f.name}={value!r}"
            for f, value in given
            if repr(value) != repr(f.default)
        )
        return f"{type(self).__name__}({', '.join(parts)})"

    def _card(self) -> Card:
        priors = {}
        for name, weak in self.weak_priors().items():
            prior = self.priors if isinstance(self.priors, str) else self.priors.get(name, "weak")
            priors[name] = weak if prior == "weak" else describe_distribution(prior)
        sections = {"Priors": priors}
        if self.fixed:
            sections["Fixed"] = {
                name: " ".join(
                    np.array2string(np.asarray(value), threshold=40, separator=", ").split()
                )
                for name, value in self.fixed.items()
            }
        return Card(self.title, [], sections)

    def __getstate__(self) -> dict[str, Any]:
        # Cached members may hold functions, and are rebuilt on demand.
        return arguments(self)

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()

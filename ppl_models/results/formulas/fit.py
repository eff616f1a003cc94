"""The methods of any fit whose model can have formulas."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.runtime import scope
from ppl_models.inference.reduction import degrees_of_freedom
from ppl_models.regression import syntax
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import Predictor
from ppl_models.results.curves import along
from ppl_models.results.fit import Fit
from ppl_models.results.formulas import drawing
from ppl_models.results.formulas.curves import SCALES, Curve, terms_along
from ppl_models.results.formulas.effects import subject_effects
from ppl_models.results.protocol import Reportable

if TYPE_CHECKING:
    import xarray as xr

_DRAWS = 2000


class FormulaFit[Bound: Reportable](Fit[Bound]):
    """A family supplies `_designs` and `_formula_rows`, and its model has ``predictors``."""

    @property
    def _designs(self) -> Mapping[str, Design]:
        """The design of each formula, by the prefix of its parameters' names."""
        raise NotImplementedError

    def _formula_rows(self, prefix: str) -> pd.DataFrame:
        """The training rows on which a formula is evaluated."""
        raise NotImplementedError

    def _chosen(self, of: str | None, covariate: str | None) -> list[tuple[Predictor, str]]:
        """Return the matching pairs of predictor and covariate; by default the smooths, if any."""
        named = {each.prefix: each for each in self.model.predictors}
        if of is not None:
            require_known("formula", of, named)
        pairs = [
            (each, name)
            for prefix, each in named.items()
            for name in syntax.variables(self._designs[prefix].formula)
            if of in (None, prefix)
        ]
        if not pairs:
            raise DataError(f"{'This model' if of is None else repr(of)} has no covariates.")
        if covariate is not None:
            require_known("covariate", covariate, dict.fromkeys(name for _, name in pairs))
            return [pair for pair in pairs if pair[1] == covariate]
        return [
            (each, name)
            for each, name in pairs
            if name in syntax.smoothed_columns(self._designs[each.prefix].formula)
        ] or pairs

    def _curve(
        self, predictor: Predictor, covariate: str, values: Any, at: Mapping[str, Any], scale: str
    ) -> Curve:
        require_known("scale", scale, SCALES)
        links = {
            each.prefix: channel.family.arguments[argument].inverse_link
            for channel in self.model.channels
            for argument, each in channel.predictors.items()
        }
        prefix = predictor.prefix
        rows = functools.cache(lambda: self._formula_rows(prefix))
        design, values = self._designs[prefix], None if values is None else np.atleast_1d(values)
        points = along(design, rows, covariate, values, at, None)
        terms = terms_along(design, points, rows()[covariate] if scale == "centred" else None)
        return Curve(predictor, self.problem.parameters, links.get(prefix), scale, points, terms)

    def _band(self, curve: Curve, prob: float) -> dict[str, np.ndarray]:
        with scope():
            return self._with_interval(curve.at, prob, _DRAWS)

    def curve(
        self,
        of: str | None = None,
        covariate: str | None = None,
        *,
        values: Any = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        prob: float = 0.89,
    ) -> pd.DataFrame:
        """What a formula gives along one covariate, for a typical subject, with pointwise bands.

        Parameters
        ----------
        of, covariate : str, optional
            The formula, such as ``"y_loc"`` or ``"transition"``, and one of its columns. By default
            the first smooth, or else the first covariate.
        values : array, optional
            Where to evaluate it; by default over the covariate's training range.
        at : dict, optional
            The other covariates, which are otherwise at their median or commonest level.
        scale : {"response", "link", "centred"}
            The argument or probability itself, its linear predictor, or that less its mean over
            the covariate's training values.

        Returns
        -------
        DataFrame
            ``estimate``, ``lower`` and ``upper``, indexed by label and by the covariate.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> truth = ppl.datasets.simulate_panel().truth
        >>> truth.curve("transition", "reward", values=[0, 1]).index.names
        FrozenList(['from_state', 'to_state', 'reward'])
        """
        curve = self._curve(*self._chosen(of, covariate)[0], values, at or {}, scale)
        return curve.table(self._band(curve, prob), self.problem.layout.coords)

    def plot_curves(
        self,
        of: str | None = None,
        covariate: str | None = None,
        *,
        values: Any = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        prob: float = 0.89,
        ax: Any = None,
    ) -> Any:
        """Each `curve` with its band: by default every smooth, or else every covariate.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ax = ppl.datasets.simulate_panel().truth.plot_curves(values=[0, 0.5, 1])
        """
        chosen, bands = self._chosen(of, covariate), []
        read = {
            each.prefix: syntax.variables(self._designs[each.prefix].formula) for each, _ in chosen
        }
        for name in at or {}:
            require_known("covariate", name, [column for own in read.values() for column in own])
        for each, name in chosen:
            held = {key: value for key, value in (at or {}).items() if key in read[each.prefix]}
            curve = self._curve(each, name, values, held, scale)
            has_rug = values is None and not curve.along.is_discrete
            rug = self._formula_rows(each.prefix)[name].dropna().to_numpy(float) if has_rug else ()
            bands.append(drawing.Band(curve, self._band(curve, prob), np.array(rug)))
        return drawing.draw(bands, self.problem.layout.coords, ax)

    def smooths(self) -> pd.DataFrame:
        """How much each smooth bends: its ``sd``, and its effective degrees of freedom, ``edf``.

        Of its ``k`` basis functions, none is used by a straight line, or by a flat cyclic smooth.
        """
        layout, named = self.problem.layout, smoothnesses(self.problem.parameters)
        if not named:
            raise DataError("This model has no smooths. Write s(x) in a formula.")
        with scope():
            used = degrees_of_freedom(self.problem, self.values)
        tables = []
        for name, p in named.items():
            sizes, leaders = p.sizes, p.leaders.reshape(p.shape)
            columns = {"sd": self.values[name], "edf": used[name].ravel()[leaders], "k": sizes}
            chosen = p.without_copies(sizes > 0)
            shown = {column: value[chosen] for column, value in columns.items()}
            tables.append(pd.DataFrame(shown, layout.entries(name, chosen, p.shared_entries)))
        return pd.concat(tables)

    def random_effects(self, prob: float | None = None) -> "xr.Dataset":
        """What each subject adds to the coefficients, on the scale of the linear predictors.

        Intercepts are named as their formula is, such as ``y_loc``, and slopes as ``y_loc_slope``,
        whose last dimension is ``y_loc_term``. With ``prob``, a first dimension ``summary`` has the
        ``estimate``, ``lower`` and ``upper``.
        """
        import xarray as xr

        params, found = self.params, {}
        for each, name in ((p, name) for p in self.model.predictors for name in p.effect_names):

            def effects(draws: Values, each: Predictor = each, name: str = name) -> np.ndarray:
                return subject_effects(each, self.problem.parameters, draws)[name]

            if prob is None:
                array = params[name].copy(data=effects(self._sample(None)).mean(0))
            else:
                table = self._with_interval(effects, prob, None)
                parts = [params[name].copy(data=part) for part in table.values()]
                array = xr.concat(parts, pd.Index(table, name="summary"))
            if name == each.slope_z:
                # A variable with the name of a dimension would replace that dimension's labels.
                array = array.rename({array.dims[-1]: each.term_dim})
            found[name.removesuffix("_z")] = array
        return xr.Dataset(found)

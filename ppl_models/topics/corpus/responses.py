"""The responses of a supervised model: matched to the documents, and summarised for the priors."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import logit

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, require_known
from ppl_models.core.names import unused
from ppl_models.execution.parts import Parts
from ppl_models.observations.table import FAMILIES
from ppl_models.tables import columns, containers, labels, suspects
from ppl_models.topics.corpus.axes import by_document, is_positional
from ppl_models.topics.corpus.counts import Corpus
from ppl_models.topics.corpus.matching import grown_to
from ppl_models.topics.corpus.totals import CorpusTotals
from ppl_models.topics.responses import AUXILIARY, LOGIT_FAMILIES, Groups, ResponseGroup

MAX_LEVELS = 100
_SHAPE = "y must be a vector, or a table with a column per response."
# The sd of the standard logistic distribution, which is the unit of a logit.
_LOGISTIC_SD = np.pi / np.sqrt(3)

# A model's ``family=``: one for all responses, one for each, or some by name.
type FamilyChoice = str | Sequence[str | None] | Mapping[Hashable, str] | None
type Levels = tuple[Hashable, ...]


class Labelled(NamedTuple):
    """Documents and their responses. A supervised model takes this pair wherever it takes data."""

    corpus: Corpus
    y: pd.DataFrame


def match_responses(
    corpus: Corpus | CorpusTotals, y: Any, names: tuple[Hashable, ...] | None = None
) -> tuple[Corpus | CorpusTotals, pd.DataFrame]:
    """Return the corpus, and ``y`` with a row per document.

    New data has the training ``names`` as columns. An open-ended corpus grows to match ``y``.
    """
    if isinstance(y, str):
        raise DataError(f"y must hold the responses themselves, as data[{y!r}] would.")
    if pd.api.types.is_scalar(y):
        raise DataError(_SHAPE)
    frame, container = containers.read(pd.Series(y) if isinstance(y, pd.Categorical) else y)
    if container in ("series", "vector") and frame.columns[0] == 0:
        frame = frame.set_axis(["y"], axis=1)
    if not frame.shape[1]:
        raise DataError(_SHAPE)
    corpus = grown_to(corpus, len(frame))
    if len(frame) != len(corpus):
        raise DataError(
            f"y has {len(frame):,} rows, but there are {len(corpus):,} documents. Give one row per "
            "document, with NaN where a response is missing."
        )
    if isinstance(y, pd.Series | pd.DataFrame):
        frame = by_document(frame, corpus.documents, "y")
    named = container == "frame" and not is_positional(frame.columns)
    if names is not None and not named:
        if frame.shape[1] != len(names):
            raise DataError(f"y has {frame.shape[1]} columns, but the fit has {listed(names)}.")
        frame = frame.set_axis(list(names), axis=1)
    frame = columns.select(frame, names or list(frame.columns))
    for _, column in frame.items() if names is None and frame.shape[1] > 1 else ():
        suspects.refuse_row_numbers(column, "If it is a response, give it another name or unit.")
    return corpus, frame.set_axis(corpus.documents)


def _chosen(family: FamilyChoice, names: Sequence[Hashable]) -> list[str | None]:
    """The family that the user chose for each response, if any."""
    if family is None or isinstance(family, str):
        return [family] * len(names)
    if isinstance(family, Mapping):
        for name in family:
            require_known("response", name, names)
        return [family.get(name) for name in names]
    if len(family) != len(names):
        raise DataError(f"family lists {len(family)} families for the responses {listed(names)}.")
    return list(family)


def _holds_labels(column: pd.Series) -> bool:
    """Numbers that were read as text are not labels, and are refused as numbers."""
    if columns.is_numeric(column):
        return False
    texts = pd.Series(column.dropna().unique()).astype(str).str.replace(r"[,%\s]", "", regex=True)
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    return is_declared or pd.to_numeric(texts, errors="coerce").notna().mean() < 0.5


def _is_ordered(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and bool(column.cat.ordered)


def _default_family(column: pd.Series, numbers_are_normal: bool) -> str:
    if _is_ordered(column):
        return "bernoulli" if len(column.cat.categories) == 2 else "ordered_logistic"
    if _holds_labels(column):
        return "bernoulli" if len(_levels(column, "categorical")) == 2 else "categorical"
    if numbers_are_normal or not columns.is_numeric(column):
        return "normal"
    values = set(column.dropna().unique())
    is_binary = values <= {0, 1} or len(values) == 2 < column.count()
    return "bernoulli" if is_binary else "normal"


def _levels(column: pd.Series, family: str) -> Levels:
    if family not in LOGIT_FAMILIES:
        return ()
    name, is_numeric = column.name, columns.is_numeric(column)
    if is_numeric:
        suspects.measurements(column, "", training=True)
    elif family == "ordered_logistic" and not _is_ordered(column):
        raise DataError(
            f"The labels of response {name!r} have no order. Give it one with "
            "pd.Categorical(values, levels, ordered=True)."
        )
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if is_declared and not _is_ordered(column) and column.nunique() > 1:
        column = column.cat.remove_unused_categories()
    levels = labels.labels_of(column)
    if family == "bernoulli" and is_numeric and set(levels) <= {0, 1} and not _is_ordered(column):
        return 0, 1
    if len(levels) < 2:
        raise DataError(
            f"Response {name!r} must hold numbers, or at least two labels, but has only "
            f"{listed(levels)}. Leave it out, or declare its labels with pd.Categorical."
        )
    most = 2 if family == "bernoulli" else MAX_LEVELS
    if len(levels) > most or (not _is_ordered(column) and len(levels) > max(2, column.count() / 2)):
        raise DataError(
            f"Response {name!r} has {len(levels):,} different values ({listed(levels, 4)}) in "
            f"{column.count():,} documents, too many for the family {family!r}, which takes up to "
            f"{most} labels that recur. Merge some, or code it as numbers."
        )
    return levels


def _coded(column: pd.Series, family: str, levels: Levels, *, training: bool) -> np.ndarray:
    """Numbers, or the positions of levels, with NaN where missing."""
    if levels:
        return FAMILIES["categorical"].read([column], {}, levels)[:, 0]
    remedy = "Code it as numbers, or choose family='categorical'."
    numbers = pd.Series(suspects.measurements(column, remedy, training=training), column.index)
    return FAMILIES[family].read([numbers.rename(column.name)], {}, ())[:, 0]


def _link_scale(y: np.ndarray, family: str, n_levels: int) -> tuple[list[float], float]:
    """The predictors that suit all documents alike, and the unit in which they vary."""
    sd = y.std(ddof=1) if len(y) > 1 else 0.0
    if family == "normal":
        return [y.mean()], sd or 1.0
    if family == "poisson":
        mean = (y.sum() + 0.5) / len(y)
        return [np.log(mean)], np.sqrt(np.log1p(max(sd**2, mean) / mean**2))
    counts = np.bincount(y.astype(int), minlength=n_levels) + 0.5
    if family == "ordered_logistic":
        return [-logit(counts[0] / counts.sum())], _LOGISTIC_SD
    return list(np.log(counts[1:] / counts[0])), _LOGISTIC_SD


def _step(y: np.ndarray) -> float:
    """Only repeated values show a scale's resolution: a few distinct ones may lie far apart."""
    values = np.unique(y)
    return np.diff(values).min() if 1 < len(values) <= len(y) / 5 else 0.0


@storable("topic_responses")
@dataclass(frozen=True, eq=False)
class Responses:
    """What training showed of the responses.

    Attributes
    ----------
    mean, sd
        For each column of ``coef``, its predictor's typical value and unit. A normal response's are
        its own mean and sd.
    step, least_sd
        For each normal response, the smallest difference of its values, and the floor that such
        rounding sets for an sd.
    families, levels
        Of each response. Without them, all are normal.
    """

    names: tuple[Hashable, ...]
    mean: Float[np.ndarray, " column"]
    sd: Float[np.ndarray, " column"]
    step: Float[np.ndarray, " normal"]
    families: tuple[str, ...] = ()
    levels: tuple[Levels, ...] = ()
    least_sd: Float[np.ndarray, " normal"] | float = 0.0

    @classmethod
    def learn(
        cls, frame: pd.DataFrame, used: np.ndarray, family: FamilyChoice, *, has_sigma: bool
    ) -> tuple[Self, pd.DataFrame]:
        """Summarise the ``used`` rows, and return all rows as numbers too.

        If the user ``has_sigma``, and no response would have one, numbers are taken to be normal.
        """
        for name, column in frame[used].items():
            if column.isna().all():
                raise DataError(
                    f"Response {name!r} is missing for every document that has words. Leave it out."
                )
        every, chosen = [column for _, column in frame.items()], _chosen(family, list(frame))
        for numbers_are_normal in (False, has_sigma):
            families = [
                own or _default_family(column, numbers_are_normal)
                for column, own in zip(every, chosen, strict=True)
            ]
            if "normal" in families or not has_sigma:
                break
        levels = list(map(_levels, every, families))
        coded = [_coded(*each, training=True) for each in zip(every, families, levels, strict=True)]
        seen = [y[used & ~np.isnan(y)] for y in coded]
        scales = list(map(_link_scale, seen, families, map(len, levels)))
        normal = [y for y, own in zip(seen, families, strict=True) if own == "normal"]
        profiles = (FAMILIES["normal"].profile(Parts([(y[:, None], {})]), ()) for y in normal)
        responses = cls(
            tuple(frame.columns),
            np.concatenate([typical for typical, _ in scales]),
            np.concatenate([[unit] * len(typical) for typical, unit in scales]),
            np.array(list(map(_step, normal))),
            tuple(families),
            tuple(levels),
            np.array([profile.scale_floor for profile in profiles]),
        )
        return responses, pd.DataFrame(np.transpose(coded), frame.index, frame.columns)

    @classmethod
    def without_data(cls, predictors: pd.Index, family: FamilyChoice, n_widths: int) -> Self:
        """The responses that known coefficients with these columns imply. Levels count from 0."""
        names: tuple[Hashable, ...] = ("y",) if family == "categorical" else tuple(predictors)
        families = tuple(own or "normal" for own in _chosen(family, names))
        if len(names) > 1 and {"categorical", "ordered_logistic"} & set(families):
            raise DataError(
                "The levels of several responses are learnt from data. Pass that data first: "
                "with_params((corpus, y), ...)."
            )
        sizes = {
            "bernoulli": 2,
            "categorical": len(predictors) + 1,
            "ordered_logistic": n_widths + 2,
        }
        levels = tuple(tuple(range(sizes.get(own, 0))) for own in families)
        zeros = np.zeros(len(predictors))
        return cls(names, zeros, zeros + 1, np.zeros(families.count("normal")), families, levels)

    @property
    def each(self) -> list[tuple[Hashable, str, Levels]]:
        """Each response's name, family and levels."""
        count = len(self.names)
        families, levels = self.families or ("normal",) * count, self.levels or ((),) * count
        return list(zip(self.names, families, levels, strict=True))

    @cached_property
    def outcomes(self) -> list[list[Hashable]]:
        """Each response's name; or if its levels are predicted one by one, a name for each."""
        taken, outcomes = list(self.names), []
        for name, family, levels in self.each:
            by_level = family in ("categorical", "ordered_logistic")
            for level in levels * by_level:
                taken.append(unused(f"{name}_{level}", taken))
            outcomes.append(taken[-len(levels) :] if by_level else [name])
        return outcomes

    @cached_property
    def _axes(self) -> list[tuple[list[Hashable], list[Hashable]]]:
        """For each response, the labels of its columns of coef and of its auxiliary entries."""
        return [
            (
                outcomes[1:] if family == "categorical" else [name],
                {"normal": [name], "ordered_logistic": outcomes[1:-1]}.get(family, []),
            )
            for (name, family, _), outcomes in zip(self.each, self.outcomes, strict=True)
        ]

    @property
    def columns(self) -> tuple[Hashable, ...]:
        """The labels of the columns of ``coef``."""
        return tuple(label for own, _ in self._axes for label in own)

    def entries(self, parameter: str) -> tuple[Hashable, ...]:
        """The labels of the entries of ``"sigma"`` or ``"level_width"``."""
        pairs = zip(self.each, self._axes, strict=True)
        own = (axes[1] for (_, family, _), axes in pairs if AUXILIARY.get(family) == parameter)
        return tuple(itertools.chain(*own))

    @cached_property
    def groups(self) -> Groups:
        places = {axis: itertools.count() for axis in ("coef", *AUXILIARY.values(), None)}
        members: dict[tuple[str, int], list[tuple[Any, ...]]] = {}
        for j, (_, family, levels) in enumerate(self.each):
            counters = places["coef"], places[AUXILIARY.get(family)]
            own = map(itertools.islice, counters, map(len, self._axes[j]))
            members.setdefault((family, len(levels)), []).append((j, *map(tuple, own)))
        return tuple(
            ResponseGroup(family, *zip(*own, strict=True)) for (family, _), own in members.items()
        )

    @property
    def normal_sd(self) -> Float[np.ndarray, " normal"]:
        normal = (g.of_columns(self.sd)[:, 0] for g in self.groups if g.family == "normal")
        return next(normal, np.zeros(0))

    def read(self, frame: pd.DataFrame) -> pd.DataFrame:
        """New responses as numbers, or as the positions of their levels."""
        pairs = zip(frame.items(), self.each, strict=True)
        coded = [_coded(column, *kind[1:], training=False) for (_, column), kind in pairs]
        return pd.DataFrame(np.transpose(coded), frame.index, frame.columns)

    def write(self, y: Float[np.ndarray, "document response"], index: pd.Index) -> pd.DataFrame:
        """The inverse of `read`."""
        written: dict[Hashable, Any] = {}
        for (name, family, levels), own in zip(self.each, y.T, strict=True):
            written[name] = own
            if levels:
                codes = np.nan_to_num(own, nan=-1).astype(int)
                is_ordered = family == "ordered_logistic"
                written[name] = pd.Categorical.from_codes(codes, list(levels), is_ordered)
            if family == "bernoulli" and pd.Index(levels).dtype.kind in "iuf":
                written[name] = np.asarray(written[name], float)
        return pd.DataFrame(written, index)

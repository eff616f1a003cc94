"""``HMMUnsupervised`` of Teradata's analytic functions: plain Baum-Welch, one model per key."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, FitWarning, listed, require_count, require_known, warn
from ppl_models.execution.parts import is_dask, without_rows
from ppl_models.hmm.model import HMM
from ppl_models.inference.engines import random_state
from ppl_models.tables import columns, containers, labels
from ppl_models.tables.keys import key_codes

_TABLES = ("Pi", "A", "B")
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)


@dataclass(frozen=True, eq=False)
class HMMTables(Mapping[str, pd.DataFrame]):
    """The three tables, also reachable by key or attribute under the ``output_tables`` names.

    ``summary`` has a row per model. ``fit`` is the ordinary fit, or the fits by key.
    """

    Pi: pd.DataFrame
    A: pd.DataFrame
    B: pd.DataFrame
    summary: pd.DataFrame
    fit: Any
    output_tables: tuple[str, ...]

    def __getitem__(self, name: str) -> pd.DataFrame:
        return dict(zip(self.output_tables, (self.Pi, self.A, self.B), strict=True))[name]

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name in vars(self).get("output_tables", ()):
            return self[name]
        raise AttributeError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.output_tables)

    def __len__(self) -> int:
        return len(self.output_tables)


def hmm_unsupervised(
    data: Any,
    seq_column: Hashable,
    obs_column: Hashable,
    hidden_state_num: int,
    model_column: Hashable = None,
    order_column: Hashable = None,
    max_iter_num: int = 10,
    epsilon: float | None = None,
    skip_column: Hashable = None,
    init_methods: str = "random",
    init_params: Any = None,
    output_tables: Sequence[str] | None = None,
    seed: int | None = None,
) -> HMMTables:
    """Train categorical hidden Markov models from one start each.

    Parameters
    ----------
    data, seq_column, obs_column, order_column
        A pandas or Dask DataFrame with one row per step. The symbols are those of the whole
        table, and case matters.
    hidden_state_num : int
    model_column : optional
        One model is trained for each of its values.
    max_iter_num, epsilon
        Stop after so many iterations, or once no probability changes by ``epsilon``.
    skip_column : optional
        Rows where it is true are removed, so that their neighbours become adjacent.
    init_methods : {"random", "flat", "input"}
    init_params : three strings; or one triple per model, as a dict or in order of key
        Such as ``("0.5 0.5", "0.9 0.1; 0.2 0.8", "no:0.25 yes:0.75; no:0.6 yes:0.4")``.
    output_tables : three names, optional
    seed : int, optional

    Examples
    --------
    >>> import ppl_models as ppl
    >>> panel = ppl.datasets.simulate_panel().data
    >>> ppl.ports.hmm_unsupervised(panel, "subject", "answer", 2, seed=1).B.columns.tolist()
    ['state', 'observed', 'probability']
    """
    require_count("hidden_state_num", hidden_state_num)
    require_count("max_iter_num", max_iter_num)
    require_known("init_methods", init_methods, ("random", "flat", "input"))
    if (init_methods == "input") != (init_params is not None):
        raise DataError("init_params is needed with init_methods='input', and only then.")
    names = tuple(output_tables or _TABLES)
    if (
        len(set(names)) != len(names)
        or len(names) != len(_TABLES)
        or isinstance(output_tables, str)
    ):
        raise DataError("output_tables needs three different names: initial, transition, emission.")
    if init_methods == "flat":
        warn("EM cannot leave a flat start: every state stays identical. Use 'random' or 'input'.")

    read = [
        name for name in (model_column, seq_column, order_column, obs_column) if name is not None
    ]
    frame, symbols, keys = _rows_to_fit(data, read, obs_column, model_column, skip_column)
    rng = random_state(seed)
    shapes = {
        "initial": (hidden_state_num,),
        "transition": (hidden_state_num,) * 2,
        f"{obs_column}_probs": (hidden_state_num, len(symbols)),
    }
    starts = {}
    for key, texts in zip(keys, _triples(init_params, keys), strict=True):
        tables = (
            [
                rng.random(shape) if init_methods == "random" else np.ones(shape)
                for shape in shapes.values()
            ]
            if texts is None
            else _parse(texts, hidden_state_num, symbols)
        )
        starts[key] = {
            name: table / table.sum(-1, keepdims=True)
            for name, table in zip(shapes, tables, strict=True)
        }

    model = HMM(
        hidden_state_num,
        {obs_column: "categorical"},
        sequence=seq_column,
        order=order_column,
        gaps="ignore",
        priors="flat",
    )
    with warnings.catch_warnings():
        # Without epsilon, stopping at max_iter_num is what was asked for.
        if epsilon is None:
            warnings.filterwarnings("ignore", ".*should not be trusted", FitWarning)
        fit = model.fit(
            frame,
            by=model_column,
            init=starts[None] if model_column is None else starts,
            max_iter=max_iter_num,
            tol=0,
            param_tol=epsilon or 0,
        )
    fits = {None: fit} if model_column is None else fit

    def table(name: str, **axes: Any) -> pd.DataFrame:
        levels = dict([(model_column, list(fits)), *axes.items()])
        result = (
            pd.MultiIndex.from_product(levels.values(), names=[None, *axes])
            .to_frame(index=False)
            .set_axis(list(levels), axis=1)
        )
        result = result.assign(probability=np.ravel([each.values[name] for each in fits.values()]))
        return result.iloc[:, int(model_column is None) :]

    states = range(hidden_state_num)
    summary = pd.DataFrame(
        [(key, each.log_likelihood, each.n_iter, each.converged) for key, each in fits.items()],
        columns=[model_column, "log_likelihood", "iterations", "converged"],
    )
    return HMMTables(
        table("initial", state=states),
        table("transition", from_state=states, to_state=states),
        table(f"{obs_column}_probs", state=states, observed=symbols),
        summary.iloc[:, int(model_column is None) :],
        fit,
        names,
    )


def _kept(data: pd.DataFrame, names: list[Hashable], skip_column: Hashable) -> pd.DataFrame:
    """The named columns, without the rows that ``skip_column`` marks."""
    if skip_column is not None and len(data):
        data = data[~_flags(columns.select(data, [skip_column])[skip_column])]
    return columns.select(data, names, may_be_empty=True)


def _coded(frame: pd.DataFrame, name: Hashable, symbols: tuple[Hashable, ...]) -> pd.DataFrame:
    """``frame``, with one column as a Categorical of these symbols."""
    frame = frame.copy(deep=False)
    frame[name] = labels.declared_as(frame[name], symbols)
    return frame


def _rows_to_fit(
    data: Any,
    names: list[Hashable],
    obs_column: Hashable,
    model_column: Hashable,
    skip_column: Hashable,
) -> tuple[Any, tuple[Hashable, ...], list[Hashable]]:
    """The rows to fit, with the whole table's symbols declared; those symbols; and the keys."""

    def each(frame: Any, change: Callable[..., pd.DataFrame], *args: object) -> Any:
        if not is_dask(frame):
            return change(frame, *args)
        return frame.map_partitions(
            lambda part: change(part, *args), meta=change(without_rows(frame), *args)
        )

    frame = each(data if is_dask(data) else containers.read(data)[0], _kept, names, skip_column)
    distinct = frame[list({obs_column, model_column} - {None})].drop_duplicates()
    distinct = columns.select(distinct.compute() if is_dask(data) else distinct, distinct.columns)
    symbols = labels.labels_of(_used_categories(distinct[obs_column]))
    keys: list[Hashable] = [None] if model_column is None else key_codes(distinct, model_column)[1]
    return each(frame, _coded, obs_column, symbols), symbols, keys


def _used_categories(column: pd.Series) -> pd.Series:
    """A Categorical with only the categories that occur, in no order of its own."""
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    return column.cat.remove_unused_categories().cat.as_unordered() if declared else column


def _flags(column: pd.Series) -> np.ndarray:
    """A column as booleans, however they are spelt. A missing value is false."""
    text = (
        column.astype(object)
        .where(column.notna(), False)
        .astype(str)
        .str.strip()
        .str.lower()
        .str.removesuffix(".0")
    )
    columns.refuse_rows(
        column, ~text.isin(_FLAGS).to_numpy(), "must be true or false, but is not", "Use booleans."
    )
    return text.map(_FLAGS).to_numpy(bool)


def _triples(init_params: Any, keys: list[Hashable]) -> list[Any]:
    """The three strings of ``init_params`` for each key, or None for each."""
    if isinstance(init_params, Mapping):
        if missing := [key for key in keys if key not in init_params]:
            raise DataError(f"init_params has nothing for the models {listed(missing)}.")
        return [init_params[key] for key in keys]
    if init_params is None or all(isinstance(part, str) for part in init_params):
        if init_params is None or len(init_params) != 3 * len(keys):
            return [init_params] * len(keys)
        return [init_params[i : i + 3] for i in range(0, len(init_params), 3)]
    if len(init_params) != len(keys):
        raise DataError(f"init_params has {len(init_params)} triples for {len(keys)} models.")
    return list(init_params)


def _parse(texts: Any, n_states: int, symbols: tuple[Hashable, ...]) -> list[np.ndarray]:
    """The initial, transition and emission probabilities that three strings hold."""
    if isinstance(texts, str) or len(texts) != 3:
        raise DataError(
            "init_params needs three strings: initial, transition and emission probabilities."
        )
    names, tables = [str(symbol) for symbol in symbols], []
    for kind, text, n_rows in zip(
        ("initial", "transition", "emission"), texts, (1, n_states, n_states), strict=True
    ):
        rows = [row.split() for row in text.split(";") if row.strip()]
        if kind == "emission":
            pairs = [[entry.rpartition(":")[::2] for entry in row] for row in rows]
            for row in pairs:
                if sorted(name for name, _ in row) != sorted(names):
                    raise DataError(
                        f"init_params has the symbols {listed(name for name, _ in row)}, but the "
                        f"data has {listed(names)}."
                    )
            rows = [[dict(row)[name] for name in names] for row in pairs]
        if len(rows) != n_rows or (
            kind != "emission" and any(len(row) != n_states for row in rows)
        ):
            raise DataError(
                f"The {kind} probabilities of init_params do not match hidden_state_num={n_states}."
            )
        table = np.array([pd.to_numeric(row, errors="coerce") for row in rows], float)
        if not ((table >= 0).all() and (table.sum(1).round(1) == 1).all()):
            raise DataError(
                f"Each row of the {kind} probabilities of init_params must be numbers whose sum "
                "rounds to 1.0."
            )
        tables.append(table[0] if kind == "initial" else table)
    return tables

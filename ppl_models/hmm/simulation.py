"""Draw observations given states, feeding them back where a channel depends on its own past."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.parameters import Values
from ppl_models.hmm import factors
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.kernel import states
from ppl_models.hmm.kernel.arithmetic import tolerance
from ppl_models.hmm.kernel.lanes import CONTINUES, settle, shifted
from ppl_models.hmm.kernel.terms import put_row, row

type Recent = Float[Array, "lag column cell"]


def draw(
    values: Values,
    data: PreparedSequences,
    history: Int[Array, " cell"],
    codes: tuple[Int[Array, " cell"] | None, ...],
    key: Array,
    recent: Recent | None = None,
) -> Float[Array, "column cell"]:
    """One observation per cell. ``codes`` are the cells' rows of each channel's table."""
    drawn = []
    for channel, table, own, channel_key in zip(
        data.channels, data.tables, codes, jax.random.split(key, len(codes)), strict=True
    ):
        rows = table and table.take(own)
        if rows is not None and recent is not None:
            rows = channel.fed_back(rows, data.parameters, recent)
        label = data.history_for(channel, history)
        arguments = channel.arguments_under(label, values, data.parameters, rows)
        drawn.append(channel.family.sample(arguments, channel_key).T)
    return jnp.concatenate(drawn) if drawn else jnp.zeros((0, len(history)))


def typical_past(data: PreparedSequences) -> Float[Array, "lag column 1"] | None:
    """Return the lags to use before a sequence's first row, or None if there are no lags.

    They are each lag's training mean. For an autoregression they are NaN, which means no deviation.
    """
    past = jnp.full((data.order, len(data.y)), jnp.nan) if data.order else None
    for channel, table in zip(data.channels, data.tables, strict=True):
        for argument, picks in table.feedback.items() if table else ():
            center = channel.predictors[argument].parameter(data.parameters).center
            if past is None or past.shape != picks.shape[1:]:
                past = jnp.full(picks.shape[1:], jnp.nan)
            past = jnp.where(picks.any(0), (picks * center[..., None]).sum(0), past)
    return None if past is None else past[..., None]


def remember(recent: Recent, y: Float[Array, "column cell"]) -> Recent:
    """Add ``y`` to the recent observations as lag 1, and drop the oldest."""
    return jnp.concatenate([y[None], recent[:-1]])


def emit(
    values: Values, data: PreparedSequences, path: Int[Array, "step lane"], key: Array
) -> Float[Array, "column step lane"]:
    """Observations for every cell given its history of states, with the data's own lags."""
    return draw(values, data, path.ravel(), jax.tree.map(jnp.ravel, data.codes), key).reshape(
        data.y.shape
    )


def simulate(
    values: Values, data: PreparedSequences, key: Array
) -> tuple[Array, Float[Array, "column step lane"]]:
    """A path and its observations, given the covariates and any exact entries of ``data``."""
    (path_key, key), chain = jax.random.split(key), factors.chain_of(values, data, observed=False)
    if data.transition.has_exact:
        path = states.draw_path(replace(chain, weights=None), path_key).cells
    else:
        path = states.prior_path(chain, path_key)
    return path, along(path, values, data, key)


def along(
    path: Int[Array, "step lane"], values: Values, data: PreparedSequences, key: Array
) -> Float[Array, "column step lane"]:
    """Observations for a given path, with lags of the observations that are drawn."""
    past = typical_past(data)
    if past is None:
        return emit(values, data, path, key)
    states_before = path
    for _ in range(data.order):
        states_before = shifted(states_before, data.lanes)
        path = path * data.n_states + states_before

    def step(t: Array, recent: Recent, y: Array) -> tuple[Recent, Array]:
        recent = jnp.where(row(data.lanes.role, t) == CONTINUES, recent, past)
        codes = jax.tree.map(lambda cells: row(cells, t), data.codes)
        drawn = draw(values, data, row(path, t), codes, jax.random.fold_in(key, t), recent)
        return remember(recent, drawn), put_row(y, t, drawn)

    def agree(a: Array, b: Array) -> Array:
        is_close = ~(jnp.abs(a - b) > tolerance(a.dtype) * jnp.abs(a))
        return is_close & (jnp.isnan(a) == jnp.isnan(b))

    guess = jnp.broadcast_to(past, (*past.shape[:2], path.shape[1]))
    _, y = settle(step, data.lanes, guess, jnp.zeros_like(data.y).swapaxes(0, 1), agree)
    return y.swapaxes(0, 1)

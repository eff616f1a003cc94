"""The hidden Markov models that users build: one model, and a mixture of them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, require_count
from ppl_models.hmm import programs
from ppl_models.hmm.data.panel import panel_of
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.fit import HMMFit, HMMMixtureFit
from ppl_models.hmm.fitting.keys import bind_each
from ppl_models.hmm.problem import BoundHMM
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.hmm.transitions import STATE_DIMS
from ppl_models.inference.ordering import require_order
from ppl_models.observations.specification import Emissions
from ppl_models.workflow.keys import KeyedProblems
from ppl_models.workflow.model import Model


class MarkovModel[Result: HMMFit](MarkovSpecification, Model[Result]):
    """What `HMM` and `HMMMixture` share: binding the specification to data."""

    label_dims = STATE_DIMS
    program = staticmethod(programs.program)
    enumerated_program = staticmethod(programs.enumerated_program)

    def __post_init__(self) -> None:
        super().__post_init__()
        names, of_chain = self._population_parameters, [part.name for part in self.chain.estimated]
        self._check_choices(names, also_fixable=[*of_chain, *self._given_arguments])
        require_order(self.order_by, names, self.observed_columns)
        for channel in self.channels:
            self.given(channel)

    def bind(self, data: Any, known: Mapping[str, Any] | None = None) -> BoundHMM:
        return BoundHMM.learn(self, data, known or {})

    def configure(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        if isinstance(problem, BoundHMM) and method == "em" and options.get("init") is not None:
            problem.note_start(options["init"])
        return problem

    def bind_each(self, data: Any, by: Any, **inputs: Any) -> KeyedProblems:
        return bind_each(self, data, by) or super().bind_each(data, by)

    def prepare(self, data: Any) -> PreparedSequences:
        """The one argument of `program` and `enumerated_program`."""
        bound = self.bind(data)
        return replace(bound.prepared, panel=panel_of(bound.rows, self.channels, self.n_states))

    @property
    def _on_dask(self) -> ModuleType:
        from ppl_models.hmm.fitting import partitioned

        return partitioned


@storable("hmm")
@dataclass(frozen=True, eq=False, repr=False)
class HMM(MarkovModel[HMMFit]):
    """A hidden Markov model, any part of which may depend on covariates.

    Parameters
    ----------
    states : int or list
        The number of hidden states, or their names.
    emissions : dict
        Maps each observed column, or tuple of columns, to a family's name, a NumPyro distribution
        class or an `Emission`. These channels are independent given the state. A family alone means
        one column called ``"y"``. With ``{}`` the states themselves are observed, in ``known``.
    initial, transition : str or dict, optional
        Formulas such as ``"age + C(group)"``. The covariates of row ``t`` drive the step from ``t``
        to ``t + 1``; those of the initial state must be constant within a sequence. ``transition``
        may hold ``(1 | subject)``, and ``initial`` may be ``"stationary"``.
        A dict such as ``{("well", "ill"): "age"}`` gives single moves formulas of their own, and
        leaves the other moves an intercept.
    sequence, order : column name, optional
        What tells sequences apart, which may be a list of columns, and what sorts the rows of each.
        Without them the rows are one sequence, in the order given.
    time : column name, optional
        In place of ``order``: each row's time, as a number, a date or a duration. The state then
        moves in continuous time, at the rates ``rate``, or ``rate_coef`` on the log scale with a
        ``transition`` formula. Zeros in ``fixed["rate"]`` rule moves out.
    time_unit : str, optional
        The unit of the rates if ``time`` holds dates or durations: ``"seconds"``, ``"minutes"``,
        ``"hours"``, ``"days"`` (the default), ``"weeks"``, ``"months"`` or ``"years"``.
    exact : state or list of states, optional
        With ``time``, the states whose every entry has a row at its very time, as a death has.
    dwell : {"poisson", "negative_binomial"}, optional
        Make the model semi-Markov: a stay lasts 1 row plus a count of this distribution, and
        ``transition`` says where the chain goes when it ends. A sequence's first stay begins at
        its first row, and its last is censored.
    gaps : {"missing", "ignore"}, optional
        What holes in a regular ``order`` mean. ``"missing"`` takes unobserved steps through them,
        and ``"ignore"`` takes successive rows as one step apart. Without it, holes earn a warning.
    known : column name, optional
        Each row's state where it is known, and a missing value elsewhere. A cell that holds
        several states, as a list or as text such as ``"mild|severe"``, is censored to them.
    weights : column name, optional
        How many times each sequence counts.
    order_by : optional
        What puts the states in ascending order: a parameter such as ``"y_scale"``, one entry of it
        such as ``("y_loc_coef", "x")``, or an observed column. A column orders them by its mean, or
        by its spread where the means do not clearly differ. The default is the first column.
    priors : "weak", "flat" or dict
        A dict maps parameters to NumPyro distributions, and leaves the rest weak.
    fixed : dict
        Maps parameters to values that are held fixed, with NaN for the free entries.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> panel = ppl.datasets.simulate_panel(seed=1).data
    >>> model = ppl.HMM(2, {"rt": "normal"}, transition="reward", sequence="subject", order="trial")
    >>> fit = model.fit(panel)
    >>> fit.params["rt_loc"].values.round(1)
    array([5.5, 6.4])
    >>> fit.decode(panel).index.equals(panel.index)
    True
    """

    states: int | Sequence[Hashable]
    emissions: Emissions

    fit_class = HMMFit


@dataclass(frozen=True, eq=False, repr=False)
class _InClusters:
    """A base that puts ``clusters`` first among `HMMMixture`'s arguments, as its field."""

    clusters: int


@storable("hmm_mixture")
@dataclass(frozen=True, eq=False, repr=False)
class HMMMixture(MarkovModel[HMMMixtureFit], _InClusters):
    """Clusters of whole sequences, each cluster with a hidden Markov model of its own.

    It is one chain whose states are named ``"<cluster>:<state>"``, with no moves between clusters.
    So it takes every keyword of `HMM`, and ``initial`` chooses the cluster as well as the state.

    Parameters
    ----------
    clusters : int
    states : int or list
        The states of each cluster.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> sequences = [list("abababab"), list("cdcdcdcd"), list("babababa"), list("dcdcdcdc")]
    >>> ppl.HMMMixture(2, 2, "categorical").fit(sequences).predict().tolist()
    [0, 1, 0, 1]
    """

    states: int | Sequence[Hashable]
    emissions: Emissions

    fit_class = HMMMixtureFit

    def __post_init__(self) -> None:
        require_count("The number of clusters", self.clusters)
        if self.initial == "stationary":
            raise DataError(
                "A mixture has no one stationary distribution: 'initial' holds its weights."
            )
        super().__post_init__()

    @property
    def n_clusters(self) -> int:
        return self.clusters

    @property
    def state_labels(self) -> tuple[Hashable, ...]:
        own = self.own_state_labels
        return tuple(f"{cluster}:{state}" for cluster in range(self.clusters) for state in own)

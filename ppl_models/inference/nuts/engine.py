"""The ``nuts`` engine: chains from every mode that matters, a brief warm-up, and aligned draws."""

import numpy as np

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.workers import in_background, in_parallel, results_of
from ppl_models.inference import laplace, turns
from ppl_models.inference.convergence import ESS_PER_CHAIN, R_HAT_LIMIT, mixing
from ppl_models.inference.nuts import metric
from ppl_models.inference.nuts.chain import STATS, Chain, Segment, precompile
from ppl_models.inference.nuts.kernel import MAX_TREE_DEPTH
from ppl_models.inference.protocol import Outcome, Problem, Report

_BRIEF = 100
_FULL = 700
# The acceptance rates aimed at: after a brief warm-up, after a full one, and after divergences.
_ACCEPT = (0.8, 0.9, 0.98)
# The most further runs that are made for a near miss, and the share of divergences that is one.
_MOST_REMEDIES, _FEW_DIVERGENCES = 4, 0.1


class _Sampler:
    """The chains, moved in step so that those in one mode can share what they learn of it."""

    def __init__(self, chains: list[Chain], homes: list[int], bar: Bar) -> None:
        self.chains, self.bar, self.n_iter = chains, bar, 0
        self.groups = [[i for i, home in enumerate(homes) if home == mode] for mode in set(homes)]

    def run(self, n: int, target_accept: float | None) -> list[Segment]:
        self.n_iter += n
        self.bar.set_description(
            "Sampling" if target_accept is None else "Warming up", refresh=False
        )
        return in_parallel(lambda chain: chain.run(n, target_accept, self.bar), self.chains)

    def extend(self, n: int) -> None:
        self.bar.total += n * len(self.chains)

    def halve_steps(self) -> None:
        for chain in self.chains:
            chain.set_step_size(chain.step_size / 2)

    def disagrees(self, segments: list[Segment]) -> bool:
        return any(metric.disagrees([segments[i] for i in group]) for group in self.groups)

    def reframe(self, segments: list[Segment]) -> None:
        for group in self.groups:
            frame = metric.refined(self.chains[group[0]].frame, [segments[i] for i in group])
            for i in group:
                self.chains[i].reframe(frame)

    def adapt(self, segments: list[Segment], n: int, target_accept: float) -> None:
        """Spend ``n`` iterations on growing windows for the metric, then tune the step size."""
        windows = [n // 7, n // 4, 2 * n // 5] if n >= 200 else []
        self.reframe([Segment(*(part[len(part) // 3 :] for part in s)) for s in segments])
        for window in windows:
            self.reframe(self.run(window, min(target_accept, _ACCEPT[0])))
        self.run(n - sum(windows), target_accept)


def fit_nuts(
    problem: Problem,
    rng: np.random.Generator,
    progress: bool | None,
    *,
    chains: int = laplace.CHAINS,
    draws: int = laplace.DRAWS,
    warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
    n_starts: int | None = None,
    init: object = None,
    checkpoint: Checkpoint = NOWHERE,
) -> Outcome:
    """Unless ``warmup`` is given, it grows by itself when the curvature at the mode misleads."""
    laplace.require_proper(problem, "NUTS")
    for name, value, least in (
        ("chains", chains, 1),
        ("draws", draws, 4),
        ("warmup", warmup or 0, 0),
        ("max_tree_depth", max_tree_depth, 1),
    ):
        require_count(name, value, least)
    if max_tree_depth > MAX_TREE_DEPTH or not (target_accept is None or 0 < target_accept < 1):
        raise DataError(
            "target_accept must lie between 0 and 1, and max_tree_depth be at most "
            f"{MAX_TREE_DEPTH}."
        )
    stand_in = turns.windowed(problem, np.zeros(problem.target.size))
    # The coordinates of smooths are not known until a mode is.
    has_smooths = bool(smoothnesses(problem.parameters))
    compiling = in_background(lambda: None if has_smooths else precompile(stand_in))
    modes, pivot, climbs = laplace.find_modes(problem, rng, n_starts, init, progress, checkpoint)
    homes = _homes([mode.log_mass for mode in modes], chains)
    started = [
        Chain(laplace.sampled_target(problem, mode), mode.gaussian, rng, max_tree_depth, checkpoint)
        for mode in (modes[home] for home in homes)
    ]
    results_of([compiling])

    def sample(earlier: list[Segment] | None = None) -> tuple[list[Segment], Values, np.ndarray]:
        segments = sampler.run(draws, None)
        if earlier:
            segments = [_thinned(*pair) for pair in zip(earlier, segments, strict=True)]
        runs = zip(homes, started, segments, strict=True)
        z = np.stack([modes[home].own(chain.frame.position(s.w)) for home, chain, s in runs])
        return segments, *laplace.aligned_draws(problem, z, pivot)

    first = _BRIEF if warmup is None else warmup if warmup < 2 * _BRIEF else _BRIEF
    with progress_bar(
        progress, "Warming up", chains * ((first if warmup is None else warmup) + draws)
    ) as bar:
        sampler, accept = _Sampler(started, homes, bar), target_accept or _ACCEPT[0]
        segments = sampler.run(first, accept) if first else []
        rest = _FULL if warmup is None else warmup - first
        if rest and (
            not all(modes[home].gaussian.usable for home in homes) or sampler.disagrees(segments)
        ):
            accept = target_accept or _ACCEPT[1]
            sampler.extend(rest if warmup is None else 0)
            sampler.adapt(segments, rest, accept)
        elif rest and warmup is not None:
            sampler.run(rest, accept)

        segments, values, orders = sample()
        mixed, thinned = mixing(values), 0
        diverged = any(s.stat("diverging").any() for s in segments)
        stuck = (
            mixed.r_hat > 1.05
            and draws >= 500
            and len(modes) == 1
            and sampler.n_iter == _BRIEF + draws
        )
        if warmup is None and draws >= 30 and (stuck or (diverged and target_accept is None)):
            accept = target_accept or _ACCEPT[2 if diverged else 1]
            sampler.extend(150 + draws)
            sampler.adapt(segments, 150, accept)
            segments, values, orders = sample()
            mixed = mixing(values)

        for _ in range(_MOST_REMEDIES if warmup is None and draws >= 500 else 0):
            divergent = np.mean([s.stat("diverging") for s in segments])
            enough = mixed.r_hat < R_HAT_LIMIT and mixed.ess >= ESS_PER_CHAIN * chains
            is_cheap = np.mean([s.stat("n_steps") for s in segments]) < 2**max_tree_depth / 8
            can_shorten = 0 < divergent < _FEW_DIVERGENCES and is_cheap and target_accept is None
            # A chain that sticks in a narrow region raises R-hat too, but less than a mode does.
            if mixed.r_hat > (1.2 if can_shorten else 1.05):
                break
            if not can_shorten and (enough or divergent):
                break
            sampler.extend(draws)
            if can_shorten:
                # A narrow region that the warm-up never visited needs shorter steps.
                sampler.halve_steps()
                (segments, values, orders), thinned = sample(), 0
            else:
                # A near miss is most often chance: run as long again, and keep every other draw.
                (segments, values, orders), thinned = sample(segments), thinned + draws
            mixed = mixing(values)

    kinds = {"n_steps": int, "tree_depth": int, "diverging": bool}
    stats: dict[str, np.ndarray] = {
        name: np.stack([s.stat(name) for s in segments]).astype(kinds.get(name, float))
        for name in STATS
    }
    converged = (
        mixed.r_hat < R_HAT_LIMIT
        and mixed.ess >= ESS_PER_CHAIN * chains
        and not stats["diverging"].any()
        and len(modes) <= chains
    )
    report = Report(
        "nuts",
        bool(converged),
        sampler.n_iter,
        stats["lp"].mean(0),
        options={
            "chains": chains,
            "draws": draws,
            "warmup": sampler.n_iter - draws - thinned,
            "target_accept": accept,
            "max_tree_depth": max_tree_depth,
        },
        climbs=climbs,
        mode_scores=tuple(mode.log_mass for mode in modes),
        chain_modes=tuple(homes),
        sample_stats=stats,
        relabelled=laplace.share_relabelled(orders),
        orders=orders,
    )
    return Outcome(laplace.mean_of(problem, values), values, report)


def _thinned(first: Segment, second: Segment) -> Segment:
    """Every other draw of the two, without losing a divergence."""
    both = Segment(*map(np.concatenate, zip(first, second, strict=True)))
    diverging = both.stat("diverging")
    diverging[1::2] = diverging.reshape(-1, 2).max(1)
    return Segment(*(part[1::2] for part in both))


def _homes(log_masses: list[float], n_chains: int) -> list[int]:
    """The mode in which each chain starts: one in each, and the rest in proportion to mass."""
    masses = np.exp(np.array(log_masses) - log_masses[0])
    homes = list(range(min(len(masses), n_chains)))
    while len(homes) < n_chains:
        homes.append(int(np.argmax(masses / (np.bincount(homes) + 0.5))))
    return sorted(homes)

"""Check the keywords of a call, and translate those that users bring from other libraries."""

import inspect
import math
import numbers
import typing
from collections.abc import Callable, Collection, Mapping

import numpy as np

from ppl_models.core.errors import DataError, require_known

# The spellings of scikit-learn, hmmlearn, gensim, NumPyro and PyMC, with what to do instead.
_REMEDIES = {
    spelling: remedy
    for spellings, remedy in {
        "random_state random_seed rng_key": "Pass seed= to fit",
        "n_init": "Pass n_starts= to fit",
        "n_iter iterations passes num_steps": "Pass max_iter= to fit",
        "verbose progress_bar progressbar": "Pass progress= to fit",
        "init_params means_init weights_init precisions_init warm_start": (
            "Pass init= to fit, with a fit or a dict of starting values"
        ),
        "num_chains": "Pass chains= to fit, with method='nuts'",
        "num_samples": "Pass draws= to fit, with method='nuts'",
        "num_warmup tune": "Pass warmup= to fit, with method='nuts'",
        "target_accept_prob": "Pass target_accept= to fit, with method='nuts'",
        "learning_method": "Pass method='em' or method='svi' to fit",
        "n_jobs cores workers": "Leave it out, since a fit uses every core",
        "lengths": "Give an HMM a list with one array per sequence, or a frame and sequence=",
        "sample_weight weights": (
            "Pass weights= to a mixture's fit, or name a column in an HMM's own weights=. For a "
            "topic model, repeat the documents"
        ),
        "covariance_type": (
            "Give a GaussianMixture covariance=. Give an HMM a 'normal' channel per column for "
            "diagonal covariances, or one 'multivariate_normal' channel for full ones"
        ),
        "reg_covar min_covar": "Leave it out, since the default priors keep variances positive",
        "n_components n_clusters num_topics": "Give the number as the model's first argument",
        "doc_topic_prior": "Give a topic model alpha=",
        "topic_word_prior eta": "Give a topic model beta=",
    }.items()
    for spelling in spellings.split()
}


def require_keyword(kind: str, name: str, known: Collection[str]) -> None:
    """Refuse a keyword that is not ``known``, naming ours if it is another library's."""
    if name not in known and name in _REMEDIES:
        raise DataError(f"Unknown {kind} {name!r}. {_REMEDIES[name]}.")
    require_known(kind, name, known)


def keywords(function: Callable[..., object]) -> dict[str, object]:
    """A function's keyword-only arguments, with their annotations."""
    arguments = inspect.signature(function).parameters.values()
    return {one.name: one.annotation for one in arguments if one.kind is one.KEYWORD_ONLY}


_KINDS: dict[object, tuple[str, Callable[[object], bool]]] = {
    int: ("a whole number", lambda value: isinstance(value, typing.SupportsIndex)),
    float: ("a number", lambda value: isinstance(value, numbers.Real) and not math.isnan(value)),
    bool: ("True or False", lambda value: isinstance(value, int | np.bool_)),
    str: ("a name", lambda value: isinstance(value, str)),
}


def require_types(options: Mapping[str, object], annotations: Mapping[str, object]) -> None:
    """Refuse an option that is annotated as a number, a flag or a name, and is something else."""
    for name, value in options.items():
        kind, *others = typing.get_args(annotations[name]) or [annotations[name]]
        if kind in _KINDS and not (value is None and type(None) in others):
            description, accepts = _KINDS[kind]
            if not accepts(value):
                raise DataError(f"{name} must be {description}, not {value!r}.")

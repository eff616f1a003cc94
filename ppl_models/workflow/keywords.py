"""Say where an argument belongs, when a model or its ``fit`` is given one that it does not take."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from ppl_models.core.errors import DataError
from ppl_models.core.frozen import Converting
from ppl_models.inference import engines
from ppl_models.inference.options import require_keyword


class CheckingKeywords(Converting):
    """Refuses, with a remedy, a keyword that a model's constructor lacks."""

    def __call__(cls: Any, *args: Any, **keywords: Any) -> Any:
        known = [field.name for field in dataclasses.fields(cls) if field.init]
        for name in keywords:
            if name not in known and name in _keywords_of_fit():
                raise DataError(
                    f"{name}= belongs to fit, as in {cls.__name__}(...).fit(data, {name}=)."
                )
            require_keyword(f"argument of {cls.__name__}:", name, known)
        return super().__call__(*args, **keywords)


def _keywords_of_fit() -> set[str]:
    of_engines = (name for method in engines.ENGINES for name in engines.options_of(method))
    return {"method", "seed", "progress", "by", *of_engines}


def _where_responses_go(inputs: Collection[str]) -> str:
    """Advice for the ``y`` of scikit-learn's ``fit(X, y)``, given the data that ``fit`` takes."""
    if "labels" in inputs:
        return "Leave y out to find clusters, or pass the rows' known components as labels=."
    if "y" in inputs:
        return "Pass responses as y= to a SupervisedLDA, or leave them out for LDA."
    return (
        "For several sequences pass a list of arrays, or a frame and the model's sequence=. For "
        "known states, name their column in the model's known=."
    )


def check_method(method: object, inputs: Collection[str]) -> None:
    """Refuse a second argument of ``fit`` that does not name an engine."""
    if isinstance(method, Iterable) and not isinstance(method, str):
        raise DataError(f"The second argument of fit is the method. {_where_responses_go(inputs)}")
    engines.require_method(method)


def refuse_inputs(model: str, inputs: Collection[str], options: Collection[str]) -> None:
    """Refuse the keywords by which only other families take data."""
    for name in ("y", "labels"):
        if name in options:
            raise DataError(f"{model}.fit does not take {name}=. {_where_responses_go(inputs)}")

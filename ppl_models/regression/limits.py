"""The limit on a formula's size, which is checked before anything of that size is made."""

from ppl_models.core.errors import DataError

MAX_TERMS = 500


def require_few_terms(what: str, count: float) -> None:
    """Refuse a formula of which the part ``what`` gives ``count`` terms or more, if too many."""
    if count > MAX_TERMS:
        raise DataError(
            f"{what} gives at least {count:,} terms; the limit is {MAX_TERMS}. Use fewer levels, "
            "interactions or degrees of freedom."
        )

"""What the rest of the package needs of a mixture model, without importing its class."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

from numpy.typing import ArrayLike

from ppl_models.core.parameters.priors import Prior
from ppl_models.inference.ordering import OrderBy
from ppl_models.observations.multivariate_normal.structures import CovarianceCode


class MixtureSpecification(Protocol):
    """A `GaussianMixture` or a `DeepGaussianMixture`."""

    @property
    def structure(self) -> str:
        """The form in which the covariances are held, as in `COVARIANCE_AXES`, or ``"deep"``."""

    @property
    def constraint(self) -> CovarianceCode:
        """What the components' covariances have in common."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of components in each layer."""

    @property
    def factor_counts(self) -> tuple[int, ...]:
        """The number of factors in each layer. A plain mixture's one layer has none."""

    @property
    def columns(self) -> Sequence[Hashable] | None: ...

    @property
    def order_by(self) -> OrderBy: ...

    @property
    def priors(self) -> str | Mapping[str, Prior]: ...

    @property
    def fixed(self) -> Mapping[str, ArrayLike]: ...

    def require_columns(self, columns: Sequence[Hashable]) -> None:
        """Raise a `DataError` unless these columns suit the model."""

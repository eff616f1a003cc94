"""A hidden Markov model's parameters: their names, axes, priors and fixed entries."""

from collections.abc import Hashable
from functools import cached_property

from ppl_models.core.parameters import Choices, Layout, Parameter
from ppl_models.hmm.data.encoding import SequenceEncoding
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.hmm.transitions import STATE_DIMS


class Parameterisation:
    """The parameters of a model, with weak priors scaled to the data that ``encoding`` describes.

    ``like`` is one for the same model and symbols. Whatever does not depend on the data's scale is
    shared with it.
    """

    def __init__(
        self,
        model: MarkovSpecification,
        encoding: SequenceEncoding,
        like: "Parameterisation | None" = None,
    ) -> None:
        self.model, self.encoding, self._like = model, encoding, like

    @cached_property
    def layout(self) -> Layout:
        if self._like:
            return self._like.layout
        model, encoding = self.model, self.encoding
        coords: dict[str, tuple[Hashable, ...]] = dict.fromkeys(STATE_DIMS, model.state_labels)
        for channel, profile in zip(model.channels, encoding.profiles, strict=True):
            coords |= channel.coords(profile)
        for predictor in model.predictors:
            coords |= predictor.coords(encoding.designs[predictor.stem], encoding.subjects)
        dims = {name: axes for part in model.parts for name, axes in part.parameter_dims().items()}
        return Layout(dims, coords)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        model, encoding, like = self.model, self.encoding, self._like
        choices = Choices(model.priors, model.all_fixed, self.layout)
        built = dict(like.parameters) if like else {}
        for probabilities in () if like else model.chain.estimated:
            built |= probabilities.parameters(choices, encoding.designs)
        for channel, profile in zip(model.channels, encoding.profiles, strict=True):
            if not (like and channel.family.is_symbolic):
                built |= channel.parameters(choices, profile, encoding.designs, model.formulas)
        return built

"""A hidden Markov model's parameters: their names, axes, priors and fixed entries."""

from functools import cached_property

from numpy.typing import ArrayLike

from ppl_models.core.parameters import Choices, Layout, Parameter
from ppl_models.hmm import move_formulas
from ppl_models.hmm.continuous.entries import kept_to_markers
from ppl_models.hmm.data.encoding import SequenceEncoding
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.hmm.transitions import STATE_DIMS, Transition
from ppl_models.observations.parameters import parameters_of


class Parameterisation:
    """The parameters of a model, with weak priors scaled to the data that ``encoding`` describes.

    ``like`` is the parameterisation of other data with the same model and symbols. Whatever does
    not depend on the data's scale is taken from it.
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
        labels = dict.fromkeys(STATE_DIMS, model.state_labels)
        return model.layout_for(labels, encoding.profiles, encoding.designs, encoding.subjects)

    @cached_property
    def chain(self) -> Transition:
        """The model's chain, with its weak priors and starts scaled to the data's gaps."""
        chain, timescale = self.model.chain, self.encoding.timescale
        return chain.scaled_to(timescale.typical_gap) if timescale else chain

    @cached_property
    def implied(self) -> dict[str, ArrayLike]:
        """The fixed zeros that can be placed only once the data's terms and symbols are known.

        They keep each move to its own formula, and an exact state to its own symbols.
        """
        model, markers, fixed = self.model, self.encoding.markers, dict[str, ArrayLike]()
        if model.by_move and (predictor := model.chain.moves.predictor):
            design, choices = (
                self.encoding.designs[predictor.prefix],
                Choices(model.priors, model.fixed, self.layout),
            )
            fixed |= move_formulas.absent_terms(model.by_move, predictor, design, choices)
        for position in {channel for channel, *_ in markers}:
            if (name := model.channels[position].name("probs")) in self.layout.dims:
                own = [marker[1:] for marker in markers if marker[0] == position]
                given = self.layout.array(name, model.fixed.get(name, float("nan")))
                fixed[name] = kept_to_markers(given, own)
        return fixed

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        model, encoding, like = self.model, self.encoding, self._like
        choices = Choices(model.priors, {**model.all_fixed, **self.implied}, self.layout)
        built = dict(like.parameters) if like else {}
        for probabilities in () if like else self.chain.estimated:
            built |= probabilities.parameters(choices, encoding.designs)
        if self.chain.dwell and not like:
            built |= self.chain.dwell.parameters(choices)
        for channel, profile in zip(model.channels, encoding.profiles, strict=True):
            if not (like and channel.family.is_symbolic):
                built |= parameters_of(channel, choices, profile, encoding.designs, model.formulas)
        predictor = model.chain.moves.predictor
        if predictor and predictor.coef not in model.fixed:
            move_formulas.require_estimated(model.by_move, built[predictor.coef])
        return built

"""Build a channel's parameters: plain arguments, coefficients, and those that labels share."""

from collections.abc import Mapping

import numpy as np

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import Choices, Parameter
from ppl_models.core.parameters.shared import Shared, for_one_label
from ppl_models.observations import arguments as kinds
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import LOGITS, Channel
from ppl_models.observations.residual_scale import restricted
from ppl_models.observations.sharing import Sharing, require_terms
from ppl_models.regression.autoregression import LagSlopes
from ppl_models.regression.coefficients import Coefficients, RegressionCoefficients
from ppl_models.regression.directions import AngleSlopes
from ppl_models.regression.formulas import Design
from ppl_models.regression.shared import SharedTerms
from ppl_models.regression.slopes import Slopes
from ppl_models.regression.terms import Formula


def parameters_of(
    channel: Channel,
    choices: Choices,
    profile: Profile,
    designs: Mapping[str, Design],
    formulas: Mapping[str, Formula],
) -> dict[str, Parameter]:
    """A channel's parameters, with a user's priors and fixed entries, and weak priors elsewhere."""
    arguments, dims = channel.family.arguments, choices.layout.dims
    terms = {argument: designs[channel.name(argument)].terms for argument in channel.regressed}
    require_terms(channel.shared, arguments, terms, channel.with_effects)
    built: dict[str, Parameter] = {}
    for argument in arguments:
        sharing = Sharing.of(argument, channel.shared, arguments)
        separate = _separate(channel, argument, choices, profile, designs, formulas)
        built |= separate
        common = [name for name in separate if channel.label_dim in dims[name]]
        if predictor := channel.predictors.get(argument):
            name, design = predictor.coef, designs[predictor.prefix]
            if (chosen := sharing.among(design.terms)).any():
                built[name] = SharedTerms.of(name, predictor.parameter(separate), chosen)
            unit = _unit(channel, argument, profile)
            built |= predictor.smooth_parameters(choices, design, built[name], unit)
            common.remove(name)
        if common and (sharing.covers_effects if predictor else sharing.is_whole):
            single = for_one_label(choices, common, channel.label_dim)
            one = _separate(channel, argument, single, profile, designs, formulas)
            for name in common:
                axis = dims[name].index(channel.label_dim)
                built[name] = Shared.of(one[name], axis, separate[name].shape[axis])
    # Files of format 1 have no rounding, and keep the objective that they were fitted to.
    is_regression = "loc" in channel.regressed and "loc" not in channel.with_effects
    if is_regression and "scale" in channel.names and profile.rounding:
        name, predictor = channel.names["scale"], channel.predictors["loc"]
        built[name] = restricted(built[name], built[predictor.coef], designs[predictor.prefix])
    return built


def _separate(
    channel: Channel,
    argument: str,
    choices: Choices,
    profile: Profile,
    designs: Mapping[str, Design],
    formulas: Mapping[str, Formula],
) -> dict[str, Parameter]:
    """The parameters of one argument, were nothing shared."""
    name, kind = channel.names[argument], channel.family.arguments[argument]
    typical = profile.typical.get(argument)
    chosen = name, choices.prior(name), choices.fixed_entries(name)
    if (predictor := channel.predictors.get(argument)) is None or kind.link is None:
        return {name: kind.build(*chosen, profile, typical)}
    design, unit = designs[predictor.prefix], _unit(channel, argument, profile)
    coefficients: RegressionCoefficients
    if kind in LOGITS:
        allowed = np.ones(choices.layout.shape(name)[::2], bool)
        coefficients = Coefficients.build(*chosen, design, allowed=allowed)
    elif kind is kinds.ANGLE:
        coefficients = AngleSlopes.on_circle(*chosen, design, profile.center, profile.middle)
    else:
        coefficients = Slopes.build(*chosen, design, kind.link(typical), unit)
        # Only a location on the data's own scale follows a linear recursion.
        is_linear = kind.in_data_units and channel.family.possible is None
        if is_linear and profile.rounding and channel.variant.components == 1:
            lags = formulas[predictor.prefix].lags
            coefficients = LagSlopes.of(coefficients, design.terms, lags, channel.columns)
    return {name: coefficients} | predictor.effect_parameters(choices, design, unit)


def _unit(channel: Channel, argument: str, profile: Profile) -> Numbers:
    """The size of the values of an argument's predictor."""
    kind = channel.family.arguments[argument]
    if kind in LOGITS:
        return 1.0
    return profile.spread if kind.in_data_units else profile.log_sd / 2

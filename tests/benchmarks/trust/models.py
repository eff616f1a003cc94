"""The models of the benchmark. A new model needs one entry here."""

from tests.benchmarks.trust import channels as emit
from tests.benchmarks.trust import emission_options as options
from tests.benchmarks.trust import hmms, multistate
from tests.benchmarks.trust.classes import mixture
from tests.benchmarks.trust.factors import Entry
from tests.benchmarks.trust.hmms import hmm
from tests.benchmarks.trust.memories import hamilton, semi_markov
from tests.benchmarks.trust.mixtures import deep_mixture, gaussian_mixture, structured_mixture
from tests.benchmarks.trust.topics import topic_model

COMPLETE = ("separation", "imbalance")
BOUNDED = (*COMPLETE, "missing")
UNBOUNDED = (*BOUNDED, "outliers")
MEASURED = (*UNBOUNDED, "rounding")
MULTIVARIATE = (*MEASURED, "rotation")

MODELS = {
    "hmm normal": Entry(hmm(3, emit.normal), MEASURED),
    "hmm student_t": Entry(hmm(2, emit.student_t), MEASURED),
    "hmm log_normal": Entry(hmm(2, emit.log_normal), MEASURED),
    "hmm gamma": Entry(hmm(3, emit.gamma), MEASURED),
    "hmm poisson, stationary": Entry(hmm(3, emit.poisson, chain=hmms.stationary), UNBOUNDED),
    "hmm negative_binomial": Entry(hmm(2, emit.negative_binomial), UNBOUNDED),
    "hmm categorical": Entry(hmm(3, emit.categorical), BOUNDED),
    "hmm multinomial": Entry(hmm(3, emit.multinomial), COMPLETE),
    "hmm beta + binomial": Entry(hmm(2, emit.beta, emit.binomial), BOUNDED),
    "hmm exponential + von_mises": Entry(hmm(2, emit.exponential, emit.von_mises), BOUNDED),
    "hmm normal + bernoulli": Entry(hmm(4, emit.normal, emit.bernoulli), BOUNDED),
    "hmm multivariate_normal": Entry(hmm(3, emit.multivariate_normal), MULTIVARIATE),
    "hmm regression": Entry(hmm(2, emit.regression), MEASURED),
    "hmm poisson regression": Entry(hmm(2, emit.poisson_regression), UNBOUNDED),
    "hmm autoregression": Entry(hmm(2, emit.autoregression), MEASURED),
    "hmm shared regression": Entry(hmm(2, options.shared_regression), MEASURED),
    "hmm steps + wrapped_cauchy": Entry(
        hmm(2, options.steps, options.wrapped_cauchy), (*BOUNDED, "rounding")
    ),
    "hmm zero-inflated poisson": Entry(hmm(2, options.zero_inflated_poisson), UNBOUNDED),
    "hmm components": Entry(hmm(2, options.components), MEASURED),
    "hmm weibull + beta_binomial": Entry(hmm(2, options.weibull, options.beta_binomial), BOUNDED),
    "hmm ordered_logistic": Entry(hmm(2, options.ordered_logistic), BOUNDED),
    "hmm multivariate_student_t": Entry(hmm(2, options.multivariate_student_t), UNBOUNDED),
    "hmm Hamilton's autoregression": Entry(hmm(2, hamilton), MEASURED),
    "hmm poisson stays": Entry(semi_markov(3, "poisson"), MEASURED),
    "hmm negative binomial stays": Entry(semi_markov(2, "negative_binomial"), MEASURED),
    "hmm covariate on moves": Entry(hmm(2, emit.normal, chain=hmms.with_covariate), MEASURED),
    "hmm random means": Entry(hmm(2, emit.random_intercepts), BOUNDED),
    "hmm random moves": Entry(hmm(2, emit.normal, chain=hmms.with_random_intercepts), BOUNDED),
    "hmm random slopes": Entry(hmm(2, emit.random_slopes), BOUNDED),
    "hmm smooth": Entry(hmm(2, emit.smooth), MEASURED),
    "hmm cycle in moves": Entry(hmm(2, emit.normal, chain=hmms.with_cycle), MEASURED),
    "hmm left-to-right": Entry(hmm(6, emit.normal, chain=hmms.left_to_right), MEASURED),
    "hmm left-to-right, untold": Entry(
        hmm(3, emit.normal, chain=hmms.left_to_right_untold), MEASURED
    ),
    "hmm continuous time": Entry(hmm(3, emit.normal, chain=multistate.irregular), MEASURED),
    "hmm illness-death": Entry(multistate.illness_death, ("missing",)),
    "hmm mixture": Entry(hmm(4, emit.normal, chain=hmms.two_clusters), MEASURED),
    "mixture full": Entry(gaussian_mixture(3, 3, "full"), MULTIVARIATE),
    "mixture tied": Entry(gaussian_mixture(4, 2, "tied"), MULTIVARIATE),
    "mixture diagonal": Entry(gaussian_mixture(3, 5, "diagonal"), MULTIVARIATE),
    "mixture spherical": Entry(gaussian_mixture(5, 3, "spherical"), MULTIVARIATE),
    "mixture structure VEI": Entry(structured_mixture(3, 4, "VEI"), MULTIVARIATE),
    "mixture structure VVE": Entry(structured_mixture(3, 3, "VVE"), MULTIVARIATE),
    "mixture structure VEV": Entry(structured_mixture(3, 2, "VEV"), MULTIVARIATE),
    "mixture structure EVV": Entry(structured_mixture(2, 3, "EVV"), MULTIVARIATE),
    "deep mixture, one layer": Entry(deep_mixture((3,), (1,), 5), MEASURED),
    "deep mixture, two layers": Entry(deep_mixture((2, 2), (2, 1), 6), MEASURED),
    "deep mixture, similar loadings": Entry(deep_mixture((3,), (2,), 8, 0.1), MEASURED),
    "deep mixture, shared loadings": Entry(deep_mixture((2, 2), (2, 1), 6, 0), MEASURED),
    "classes": Entry(mixture(3, *[emit.categorical] * 5), BOUNDED),
    "classes of mixed columns, membership": Entry(
        mixture(3, emit.normal, emit.poisson, emit.categorical, membership=True), MEASURED
    ),
    "classes of regressions": Entry(mixture(3, emit.regression), MEASURED),
    "classes of poisson regressions in groups": Entry(
        mixture(2, emit.poisson_regression, group_size=3), UNBOUNDED
    ),
    "topics": Entry(topic_model(4), COMPLETE),
    "topics, normal response": Entry(topic_model(3, "normal"), BOUNDED),
    "topics, bernoulli response": Entry(topic_model(3, "bernoulli"), BOUNDED),
    "topics, prevalence": Entry(topic_model(3, prevalence=True), COMPLETE),
}

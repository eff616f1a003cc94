"""The fit of a `SupervisedLDA`: its queries, with its plots."""

from ppl_models.core.codec import storable
from ppl_models.topics.fit import TopicFit
from ppl_models.topics.results import plots
from ppl_models.topics.results.predictions import ResponseQueries


@storable("supervised_topic_fit")
class SupervisedFit(ResponseQueries, TopicFit):
    """A fitted `SupervisedLDA`: a `TopicFit` that also predicts responses."""

    plot_coefficients = plots.plot_coefficients
    plot_predictions = plots.plot_predictions

"""The fitted topic models: their queries, with their plots."""

from ppl_models.core.codec import storable
from ppl_models.topics.results import plots
from ppl_models.topics.results.predictions import ResponseQueries
from ppl_models.topics.results.queries import TopicQueries


@storable("topic_fit")
class TopicFit(TopicQueries):
    """A fitted `LDA`.

    Methods take a `Corpus`, a matrix of counts, raw texts after `Corpus.from_texts`, or by default
    the training corpus. Words that training never saw are ignored, and counted in a warning. Topics
    are numbered from 0, largest first. The manual's page on topic models describes ``history``.
    """

    plot_top_words = plots.plot_top_words
    plot_prevalence = plots.plot_prevalence
    plot_effects = plots.plot_effects


@storable("supervised_topic_fit")
class SupervisedFit(ResponseQueries, TopicFit):
    """A fitted `SupervisedLDA`: a `TopicFit` that also predicts responses."""

    plot_coefficients = plots.plot_coefficients
    plot_predictions = plots.plot_predictions

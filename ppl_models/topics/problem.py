"""A bound topic model with the engines that fit it and the checks that criticise it."""

from dataclasses import dataclass

from ppl_models.core.codec import storable
from ppl_models.core.errors import require_known
from ppl_models.topics import joint, nuts
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.checks import DocumentChecks
from ppl_models.topics.collapsed import em, svi


@storable("bound_topics")
@dataclass(eq=False)
class TopicProblem(BoundTopics):
    """What a topic model's fit holds. The engines themselves need only its base class."""

    engines = {  # noqa: RUF012
        "em": em.fit_em,
        "map": joint.fit_map,
        "svi": svi.fit_svi,
        "nuts": nuts.fit_nuts,
    }

    def checks(self, unit: str | None = None) -> DocumentChecks:
        require_known("unit", unit or "document", ["document"])
        return DocumentChecks(self)

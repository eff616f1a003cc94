"""A bound topic model with the engines that fit it and the checks that criticise it."""

from dataclasses import dataclass
from typing import ClassVar

from ppl_models.core.codec import storable
from ppl_models.topics import joint
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.checks import DocumentChecks
from ppl_models.topics.collapsed import em, svi


@storable("bound_topics")
@dataclass(eq=False)
class TopicProblem(BoundTopics):
    """What a topic model's fit holds. The engines themselves need only its base class."""

    engines: ClassVar = {
        "em": em.fit_em,
        "map": joint.fit_map,
        "svi": svi.fit_svi,
        "nuts": joint.fit_nuts,
    }

    def checks(self, unit: str | None = None) -> DocumentChecks:
        return self._choose_unit(unit or "document", {"document": DocumentChecks})

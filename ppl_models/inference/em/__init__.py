"""Expectation-maximisation: the step that a family supplies, and its accelerated iteration."""

from ppl_models.inference.em.iterations import CHUNK, Controls, State, advance, init, iterate

__all__ = ["CHUNK", "Controls", "State", "advance", "init", "iterate"]

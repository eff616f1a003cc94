"""Topic models: latent Dirichlet allocation, alone or with responses.

Start with `model` (what users construct) and `programs` (the models in NumPyro). `bound` joins a
model to a corpus, and `problem` gives it its engines: EM and SVI from `collapsed`, and MAP and NUTS
from `joint`. Topics bring their own engines because every document has proportions of its own,
which are too many to treat as ordinary parameters.
"""

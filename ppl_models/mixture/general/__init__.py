"""Mixtures of any emissions: latent classes, mixed columns and regressions.

A unit is what has one component: a row, or with ``group=`` the rows of one group.

Start with `programs`, which states the model. `model` is what a user builds, `reading` turns a
frame into `rows`, and `prepared` lays those out for the `kernel`. `arranged` joins the model to
that data, `bound` adds what the engines ask for (`starts`, `em`), and `fit` is what comes back,
with its `queries`, `reports` and `plots`.
"""

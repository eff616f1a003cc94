"""Gaussian mixtures, deep Gaussian mixtures, and in `general` mixtures of any emissions.

Start with `programs`, which states the models. `model` is what a user builds, `data` reads a table,
`arranged` lays it out for the kernel, `bound` adds what the engines ask for (`starts`, `em`), and
`fit` is what comes back. `gaussian` is the kernel, `deep` holds the layers, and `results` the
queries and plots.
"""

"""Sums over a corpus's tokens in pure JAX, with each token's topic summed out.

`tiles` lays the counts out, `sums` adds over them, and `queries` builds on those sums to answer
questions about documents at fixed parameters.
"""

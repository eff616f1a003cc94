"""Fits, and what any fit offers: ArviZ groups, diagnostics, cross-validation, plots and storage.

A fit is of a model with its data, whose bases are here too: `bound`, and `partitioned` for Dask.
"""

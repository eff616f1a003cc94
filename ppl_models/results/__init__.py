"""Fits, and what any fit offers: ArviZ groups, diagnostics, cross-validation, storage."""

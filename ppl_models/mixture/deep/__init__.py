"""Layers of factor analysers: their paths, M-step, symmetries, starts and parameter count.

A plain mixture is one layer without factors, so it uses `layers` too.
"""

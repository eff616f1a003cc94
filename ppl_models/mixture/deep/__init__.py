"""Layers of factor analysers: their paths, M-step, symmetries, starts and parameter count."""

"""Gaussian mixtures, mixtures of factor analysers and deep Gaussian mixtures."""

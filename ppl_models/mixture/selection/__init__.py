"""EM for the many Gaussian mixtures of one `select`, whatever their sizes and structures, at once.

The structure is data and the components are padded, so one compiled program serves them all, with
the climbs side by side in lanes. `step` is that program, `translation` turns models and values into
its arrays and back, `lanes` runs climbs on it, and `fits` searches.
"""

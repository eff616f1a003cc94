"""EM and SVI with the topics and the documents' proportions integrated out.

A sweep updates every token's responsibilities once. `documents` and `words` hold its two compiled
halves, `updates` the M-step and the objective, and `climb` the sweeps from one start. `em` and
`svi` are the engines.
"""

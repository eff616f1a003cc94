"""What a label says about the observed columns: the families, their priors and their M-steps.

`table` lists the families, `emission` is how a user names one, and `channel` ties one to columns.
"""

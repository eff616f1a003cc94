"""What the engines need of a hidden Markov model: its EM step, starts, moves and symmetries.

`keys` binds it to each key of ``by=``, `partitioned` to a Dask DataFrame, and `reach` finds the
parameters on which the data bears.
"""

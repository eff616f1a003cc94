"""What the engines need of a hidden Markov model: its EM step, starts and symmetries.

`starters` chooses among the kinds of start. `keys` binds the model to each key of ``by=``, and
`partitioned` to a Dask DataFrame. `reach` finds the parameters on which the data bears.
"""

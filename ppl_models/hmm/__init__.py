"""Hidden Markov models.

`model` is what users build and `programs` is the model in NumPyro. `data` reads their frames,
`kernel` holds the recursions, `fitting` is what the engines need, and `fit` answers questions with
the help of `results`.
"""

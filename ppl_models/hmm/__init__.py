"""Hidden Markov models.

`model` is what users build, from the arguments in `specification`, and `programs` is the model in
NumPyro. `data` binds it to their frames, and `factors` turns parameter values into the input of the
recursions in `kernel`. `problem` adds what the engines need, from `fitting`, and `fit` answers
questions with the help of `results`.
"""

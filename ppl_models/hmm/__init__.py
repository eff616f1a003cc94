"""Hidden Markov models.

`model` is what users build, from the arguments in `specification`, and `programs` is the model in
NumPyro. `data` reads their frames, `bound` joins the two, and `factors` turns parameter values into
the input of the recursions in `kernel`. `fitting` is what the engines need, and `fit` answers
questions with the help of `results`.
"""

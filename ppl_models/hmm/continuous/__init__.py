"""Continuous time: a state that can move at any instant, and is seen at irregular times.

`timescale` measures the gaps between rows, and `spans` lists the distinct ones. `rates` turns the
parameters into a matrix for each span with the help of `exponentials`, and the kernel then runs as
it does in discrete time. `entries` finds the rows at which an ``exact`` state is entered.
"""

"""The kernel: one pass over the rows scores a finite mixture of Gaussians and sums its moments."""

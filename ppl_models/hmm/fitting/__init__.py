"""What the engines need of a hidden Markov model: its EM step, starts, moves and symmetries."""

"""The trust benchmark: how often a default fit is right, and whether it knows when it is not."""

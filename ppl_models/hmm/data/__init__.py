"""From a user's frame to sorted, checked rows, and from those to the arrays that programs take."""

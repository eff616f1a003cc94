"""The engines, and the search for modes that they share. They know a `Problem`, and no family."""

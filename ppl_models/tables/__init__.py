"""Every kind of frame, read by column name into one checked table."""

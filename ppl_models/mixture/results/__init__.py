"""What a fitted mixture says about rows: predictions, cross-validation and plots."""

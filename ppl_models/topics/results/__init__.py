"""What a fitted topic model can tell: proportions, top words, predictions, findings and plots."""

"""What every layer shares: errors, parameters, array helpers and the codec of saved fits."""

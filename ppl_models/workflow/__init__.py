"""The steps that users take with any model: fit, compare, calibrate, or bring their own."""

"""The signals, summaries and alarms that follow from counts and biases, in NumPy."""

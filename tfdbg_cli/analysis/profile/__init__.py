"""Says where a run's time and memory go."""

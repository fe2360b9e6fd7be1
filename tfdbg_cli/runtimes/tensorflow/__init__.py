"""TensorFlow sessions, functions and eager code."""

"""Opens .keras files. The model then runs under the adapter of Keras's backend, as a script's own would."""

"""Functions of a trace."""

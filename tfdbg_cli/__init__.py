"""tfdbg: a terminal debugger for tensor programs."""

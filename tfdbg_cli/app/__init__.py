"""The ways in, and the only package that joins a runtime to the layers above it.

Start with `session.py`, which puts a debugger, a service and a front end together. `cli/` is the command line,
`wrap.py` is the Python API, and `pytest/` is the pytest plug-in. `launcher/` runs an unedited script, `diff/` runs
the two sides of a comparison, and `plugins.py` is the table of adapters.
"""

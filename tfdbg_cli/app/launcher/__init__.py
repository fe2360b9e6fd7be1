"""Runs an unedited program under tfdbg, as a guest in its process.

Start with `script.py`, which runs a script as Python would. `hooks.py` installs each runtime's adapter when the program
imports that runtime, and `interrupts.py` turns Ctrl-C and SIGUSR1 into a stop.
"""

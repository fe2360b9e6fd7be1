"""Runs an unedited program under tfdbg, as a guest in its process.

Start with `script.py`, which runs a script as Python would. `hooks.py` installs each runtime's adapter when the program
imports that runtime, and `children.py` notes the processes and threads that go unwatched. `interrupts.py` turns Ctrl-C
and SIGUSR1 into a stop. It builds on `signals.py`, which shares the process's handlers with the program, and on
`held_exceptions.py`, which keeps what those handlers raise away from our own `except` clauses. `ending.py` sees to it
that the verdict is printed and the process ends, however the program behaves.
"""

"""Divides a program into runs and training steps, in the same way for every framework.

An adapter reports what the program does as `events`. Start at `segmenter`, which turns them into the end of a run, and
into each run's kind and step number. `manual` lets the program end a step itself.
"""

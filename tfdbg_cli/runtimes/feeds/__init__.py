"""The inputs of a model that tfdbg runs by itself.

A model declares them (`signature.py`).
They are read from files (`reading.py`), made up (`synthetic.py`), or converted from another program's (`fitting.py`).
"""

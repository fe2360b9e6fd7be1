"""The inputs of a model that tfdbg runs by itself.

They are read from files (`reading.py`), made up (`synthetic.py`), or converted from another program's (`fitting.py`).
"""

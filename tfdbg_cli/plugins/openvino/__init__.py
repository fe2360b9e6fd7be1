"""OpenVINO: IR files, compiled models and infer requests.

`declaration.py` is what tfdbg reads first. `adapter.py` meets the program's calls, `program.py` makes a run of each,
and `graph.py` with `kernels.py` replays one op by op.
"""

"""LiteRT, which was TensorFlow Lite: .tflite files, interpreters and signature runners.

`declaration.py` is what tfdbg reads first. `adapter.py` meets the program's calls, `program.py` makes a run of each,
and `graph.py` with `kernels.py` replays one op by op. Quantised tensors are given in real units throughout.
"""

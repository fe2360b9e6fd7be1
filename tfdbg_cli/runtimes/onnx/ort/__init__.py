"""Everything that needs ONNX Runtime, and is imported only where that is installed.

Start at `backend.py`. The profiler, the NaN probes and the search for widened nodes each work in a clone of the
program's session, which `session.py` makes.
"""

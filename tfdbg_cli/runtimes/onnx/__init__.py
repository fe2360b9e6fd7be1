"""ONNX models, on ONNX Runtime or on the reference evaluator that comes with the onnx package.

The program's call always runs in its own session. To see inside it, tfdbg replays the graph one node at a time.

Start at `adapter.py`, which wraps or patches a session. `wrappers.py` turns each call into an OnnxCall (`call.py`),
which talks to either runtime through a Backend (`backend.py`). `declaration.py` and `files.py` open a model with no
script, for the command line and for `diff`.

    model/      reads a model's protobuf and weights
    feeds/      reads, makes up and converts a model's inputs
    replay/     runs a model node by node
    ort/        the backend for ONNX Runtime
    reference/  the backend for the reference evaluator
    export/     writes the small models and scripts of `repro`

A call that is not watched never imports the onnx package, which is why some imports are inside functions.
"""

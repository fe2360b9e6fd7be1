"""The adapters, which join each runtime to tfdbg. Each is imported only when its runtime is used.

Start with `adapter`, which says what every adapter provides. examples/numpy_runtime.py is a small, whole one.

- `graph` drives a runtime whose calls can be replayed node by node, and `eager` one whose ops are seen as they run.
- `steps` decides where runs and training steps end.
- `onnx`, `torch`, `jax`, `tensorflow` and `tvm` are the adapters themselves.
- The other modules are helpers that several adapters share.
"""

"""The reference evaluator that comes with the onnx package. Start at `backend.py`."""

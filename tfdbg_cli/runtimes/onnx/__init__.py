"""ONNX models, on ONNX Runtime or the reference evaluator."""

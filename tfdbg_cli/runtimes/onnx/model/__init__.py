"""Reads an ONNX model without running it. Start at `loading.py`; `source.py` holds the files that it reads."""

"""Protobuf messages. Read and edit the .proto files; `generate` makes the `_pb2` modules from them.

Start with recording.proto, the format of recordings.
"""

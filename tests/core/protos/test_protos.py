from importlib import import_module

import pytest
from google.protobuf import descriptor_pb2

from tfdbg_cli.core.protos import generate
from tfdbg_cli.core.protos.debug_pb2 import DebugOptions


def without_json_names(messages):
    """protoc spells them out in a descriptor set, and leaves them implied in a module."""
    for message in messages:
        without_json_names(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")


def test_generated_modules_match_their_proto_files(tmp_path):
    pytest.importorskip("grpc_tools")
    generate.protoc(f"--descriptor_set_out={tmp_path / 'all'}")
    files = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "all").read_bytes()).file
    assert len(files) == len(list(generate.FOLDER.glob("*_pb2.py")))
    for expected in files:
        module = import_module(expected.name.removesuffix(".proto").replace("/", ".") + "_pb2")
        found = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        without_json_names([*expected.message_type, *found.message_type])
        assert found == expected, "stale: run python -m tfdbg_cli.core.protos.generate"


def test_watches_have_the_same_bytes_as_tensorflows():
    pytest.importorskip("tensorflow")
    from tensorflow.core.protobuf import debug_pb2

    watch = {
        "node_name": "dense",
        "output_slot": -1,
        "debug_ops": ["DebugIdentity", "DebugNanCount"],
        "debug_urls": ["file:///runs"],
        "tolerate_debug_op_creation_failures": True,
    }
    fields = {"debug_tensor_watch_opts": [watch], "global_step": 7, "reset_disk_byte_usage": True}
    assert DebugOptions(**fields).SerializeToString() == debug_pb2.DebugOptions(**fields).SerializeToString()

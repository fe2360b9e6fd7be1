"""Compiles an ONNX model with TVM, for `diff --tvm`."""

import warnings
from collections.abc import Mapping, Sequence

import tvm
from onnx import ModelProto
from onnx.external_data_helper import load_external_data_for_model
from tvm import relax

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.files import OnnxModel
from tfdbg_cli.runtimes.tvm.adapter import create_decorator
from tfdbg_cli.runtimes.tvm.feeder import call_entry
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.values import Value


class CompiledModel(OnnxModel):
    """Takes its feed as the ONNX model does, and is compiled afresh for each run."""

    label_suffix = ", compiled"
    needs_statistics = True

    def run(self, feed: Mapping[str, Value], observer: Observer, notices: Sequence[str] = ()) -> object:
        whole = self.backend.replay.model.whole()
        load_external_data_for_model(whole, str(self.source.folder))
        with create_decorator(None).install(Attachment(observer)):
            return call_entry(build(whole, feed), [feed[name] for name in self.required_inputs()])


def build(model: ModelProto, feed: Mapping[str, Value]) -> relax.VirtualMachine:
    """A virtual machine for the CPU, fixed to the feed's shapes. The model must hold all its weights."""
    from tvm.relax.frontend.onnx import from_onnx

    try:
        with warnings.catch_warnings(action="ignore"):
            module = from_onnx(model, shape_dict={name: list(value.shape) for name, value in feed.items()})
            return relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    except Exception as error:
        raise Unsupported(f"TVM cannot compile this model: {describe_exception(error).splitlines()[0]}") from None

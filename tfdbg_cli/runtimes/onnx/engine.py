"""Everything that watching a model needs. Importing this loads the onnx package, which an unwatched run never does."""

from collections.abc import Mapping, Sequence

from tfdbg_cli.runtimes.onnx.interpreter import Interpreter
from tfdbg_cli.runtimes.onnx.kernels import Kernels, Loader
from tfdbg_cli.runtimes.onnx.model import Model
from tfdbg_cli.runtimes.onnx.program import Program
from tfdbg_cli.runtimes.onnx.signature import inputs_of
from tfdbg_cli.runtimes.tracer import Tracer
from tfdbg_cli.trace.model import Tensor


class Engine:
    def __init__(self, model: Model, loaders: Sequence[Loader]) -> None:
        self.model = model
        self.inputs = inputs_of(model.proto)
        self.program = Program(model)
        self.kernels = Kernels(self.program, loaders)

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        return Interpreter(self.program, self.kernels, tracer).run()

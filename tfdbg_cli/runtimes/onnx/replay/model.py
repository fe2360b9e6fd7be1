"""What a replay needs of a model. Importing this loads the onnx package, which an unwatched run never does."""

from collections.abc import Mapping, Sequence

from onnx import TensorProto

from tfdbg_cli.runtimes.onnx.model.loading import Model
from tfdbg_cli.runtimes.onnx.model.signature import inputs_of
from tfdbg_cli.runtimes.onnx.replay.kernels import Kernels, Loader
from tfdbg_cli.runtimes.onnx.replay.program import Instruction, Program
from tfdbg_cli.runtimes.onnx.replay.widening import Widening


class ReplayModel:
    """A model that is ready to be replayed: its instructions and their kernels. All runs of a session share one."""

    def __init__(self, model: Model, loaders: Sequence[Loader]) -> None:
        self.model = model
        self.inputs = inputs_of(model.proto)
        self.program = Program(model)
        self.kernels = Kernels(self.program, loaders)
        self.widened: Mapping[Instruction, Widening] = {}

    def uses_float16(self) -> bool:
        dtypes = [declared.dtype for declared in self.inputs.values()]
        dtypes += [weight.dtype for weight in self.program.weights.values()]
        casts = [node.attributes.get("to") for node in self.program.nodes if node.op == "Cast"]
        return "float16" in dtypes or TensorProto.FLOAT16 in casts

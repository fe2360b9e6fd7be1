"""Maps the kernels of ONNX Runtime's optimised graph back to the model's nodes."""

import re
from collections import defaultdict, deque

from onnx import GraphProto, NodeProto

from tfdbg_cli.runtimes.onnx.model.loading import graphs_in
from tfdbg_cli.runtimes.onnx.ort.optimized import WIDENED
from tfdbg_cli.runtimes.onnx.replay.program import CALL, Program, Step
from tfdbg_cli.trace.op_kind import OpKind

# A kernel for the blocked layout of channels is named after a tensor, and all the tensors around it are renamed.
_BLOCKED_SUFFIX = re.compile(r"(_bn|_mul)?_nchwc(_token_\d+)?$")


class KernelMap:
    """A kernel computes the nodes that lie between its outputs and the nearest tensors that optimising left."""

    def __init__(self, program: Program, optimized: GraphProto) -> None:
        self._steps = program.steps
        called = [step.bodies[CALL] for step in program.steps.values() if CALL in step.bodies]
        private = {step for body in called for step in body.steps}  # their tensors' names mean nothing outside
        self._makers = {
            name: step for step in self._steps.values() if step not in private for name in step.proto.output
        }
        graphs = list(graphs_in(optimized))
        kernels = [kernel for graph in graphs for kernel in graph.node]
        self._left = {name.removeprefix(WIDENED) for kernel in kernels for name in kernel.output}
        self._left |= {tensor.name for graph in graphs for tensor in graph.initializer}
        self._named = [self._named_after(kernel) for kernel in kernels]
        self._taken = set(filter(None, self._named))
        covered = [self._cover(kernel, step) for kernel, step in zip(kernels, self._named, strict=True)]
        self._add_followers([steps for kernel, steps in zip(kernels, covered, strict=True) if _is_blocked(kernel)])
        _share_with_helpers(kernels, covered)
        order = {step: position for position, step in enumerate(self._steps.values())}
        self._by_name: dict[str, tuple[str, ...]] = {}
        self._unnamed: dict[str, deque[tuple[str, ...]]] = defaultdict(deque)
        for kernel, steps in zip(kernels, covered, strict=True):
            names = tuple(step.node.name for step in sorted(steps, key=order.__getitem__))
            if kernel.name:
                self._by_name[kernel.name] = names
            else:
                self._unnamed[kernel.op_type].append(names)

    def nodes_of(self, kernel: str, op: str) -> tuple[str, ...]:
        """Ask in running order: that is all there is to tell apart the kernels for which the profiler made up names."""
        if kernel not in self._by_name:
            self._by_name[kernel] = self._unnamed[op].popleft() if self._unnamed[op] else ()
        return self._by_name[kernel]

    def _named_after(self, kernel: NodeProto) -> Step | None:
        if _is_blocked(kernel):
            return self._makers.get(_BLOCKED_SUFFIX.sub("", kernel.name))
        name = kernel.name
        while name and name not in self._steps:  # a fusion adds its own name after a slash
            name = name.rpartition("/")[0]
        step = self._steps.get(name)
        return None if step and step.bodies and name != kernel.name else step

    def _cover(self, kernel: NodeProto, named: Step | None) -> list[Step]:
        if kernel.name.startswith(WIDENED):
            return []
        outputs = [name.removeprefix(WIDENED) for name in kernel.output if name]
        steps = [named] if named else []
        # Sibling bodies may use the same tensor names, so a node's own are not looked up.
        pending = [self._makers.get(name) for name in outputs if not (named and name in named.proto.output)]
        pending += self._vanished_before(named, kernel) if named else []
        while pending:
            step = pending.pop()
            if step and step not in self._taken and step.node.kind is not OpKind.CONSTANT:
                self._taken.add(step)
                steps.append(step)
                pending += self._vanished_before(step, kernel)
        return steps or [self._makers[name] for name in outputs[:1] if name in self._makers]

    def _add_followers(self, blocked: list[list[Step]]) -> None:
        """A blocked convolution takes in the sum and the activation after it, and keeps its own name."""
        places = {step: place for place, steps in enumerate(blocked) for step in steps}
        for step in self._steps.values():
            makers = [self._makers.get(name) for name in step.proto.input]
            if step not in self._taken and (known := [places[maker] for maker in makers if maker in places]):
                places[step] = max(known)
                blocked[max(known)].append(step)

    def _vanished_before(self, step: Step, kernel: NodeProto) -> list[Step | None]:
        if _is_blocked(kernel) and step.node.op == kernel.op_type:
            return []
        return [self._makers.get(name) for name in step.proto.input if name and name not in self._left]


def _is_blocked(kernel: NodeProto) -> bool:
    return kernel.domain == "com.microsoft.nchwc"


def _share_with_helpers(kernels: list[NodeProto], covered: list[list[Step]]) -> None:
    """A kernel that the optimiser added, such as a change of layout, belongs to the kernel that it serves."""
    readers: dict[str, list[Step]] = {}
    for kernel, steps in zip(reversed(kernels), reversed(covered), strict=True):
        if not steps:
            steps += next((readers[name] for name in kernel.output if readers.get(name)), [])
        readers |= dict.fromkeys(filter(None, kernel.input), steps)
    makers = {name: steps for kernel, steps in zip(kernels, covered, strict=True) for name in kernel.output}
    for kernel, steps in zip(kernels, covered, strict=True):
        if not steps and kernel.input:
            steps += makers.get(kernel.input[0], [])

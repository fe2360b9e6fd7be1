"""Maps the kernels of ONNX Runtime's optimised graph back to the model's nodes."""

import re
from collections import defaultdict, deque

from onnx import GraphProto, NodeProto

from tfdbg_cli.runtimes.onnx.model.loading import graphs_in
from tfdbg_cli.runtimes.onnx.ort.optimized import WIDENED
from tfdbg_cli.runtimes.onnx.replay.program import CALL, Instruction, Program
from tfdbg_cli.trace.ops.kinds import OpKind

# A kernel that uses the blocked (NCHWc) layout is named after a tensor, and all the tensors around it are renamed.
_BLOCKED_SUFFIX = re.compile(r"(_bn|_mul)?_nchwc(_token_\d+)?$")


class KernelMap:
    """Says which of the model's nodes each kernel stands for.

    Those are the nodes between the kernel's outputs and the nearest earlier tensors that survived optimisation.
    """

    def __init__(self, program: Program, optimized: GraphProto) -> None:
        self._instructions = program.instructions
        called = [caller.bodies[CALL] for caller in program.instructions.values() if CALL in caller.bodies]
        private = {instruction for body in called for instruction in body.instructions}  # their tensor names are local
        self._producers = {
            name: instruction
            for instruction in self._instructions.values()
            if instruction not in private
            for name in instruction.proto.output
        }
        graphs = list(graphs_in(optimized))
        kernels = [kernel for graph in graphs for kernel in graph.node]
        self._surviving = {name.removeprefix(WIDENED) for kernel in kernels for name in kernel.output}
        self._surviving |= {tensor.name for graph in graphs for tensor in graph.initializer}
        self._named = [self._named_after(kernel) for kernel in kernels]
        self._assigned = set(filter(None, self._named))
        # A group is the instructions that one kernel stands for.
        groups = [self._group_of(kernel, named) for kernel, named in zip(kernels, self._named, strict=True)]
        self._add_absorbed([group for kernel, group in zip(kernels, groups, strict=True) if _is_blocked(kernel)])
        _attribute_added_kernels(kernels, groups)
        order = {instruction: position for position, instruction in enumerate(self._instructions.values())}
        self._by_name: dict[str, tuple[str, ...]] = {}
        self._unnamed: dict[str, deque[tuple[str, ...]]] = defaultdict(deque)
        for kernel, group in zip(kernels, groups, strict=True):
            names = tuple(instruction.node.name for instruction in sorted(group, key=order.__getitem__))
            if kernel.name:
                self._by_name[kernel.name] = names
            else:
                self._unnamed[kernel.op_type].append(names)

    def nodes_of(self, kernel: str, op: str) -> tuple[str, ...]:
        """Call this in running order, which is all that tells apart the kernels that have no name."""
        if kernel not in self._by_name:
            self._by_name[kernel] = self._unnamed[op].popleft() if self._unnamed[op] else ()
        return self._by_name[kernel]

    def _named_after(self, kernel: NodeProto) -> Instruction | None:
        if _is_blocked(kernel):
            return self._producers.get(_BLOCKED_SUFFIX.sub("", kernel.name))
        name = kernel.name
        while name and name not in self._instructions:  # a fusion adds its own name after a slash
            name = name.rpartition("/")[0]
        instruction = self._instructions.get(name)
        return None if instruction and instruction.bodies and name != kernel.name else instruction

    def _group_of(self, kernel: NodeProto, named: Instruction | None) -> list[Instruction]:
        if kernel.name.startswith(WIDENED):
            return []
        outputs = [name.removeprefix(WIDENED) for name in kernel.output if name]
        group = [named] if named else []
        # Sibling bodies may use the same tensor names, so the named node's own outputs are not looked up.
        pending = [self._producers.get(name) for name in outputs if not (named and name in named.proto.output)]
        pending += self._fused_producers(named, kernel) if named else []
        while pending:
            instruction = pending.pop()
            if instruction and instruction not in self._assigned and instruction.node.kind is not OpKind.CONSTANT:
                self._assigned.add(instruction)
                group.append(instruction)
                pending += self._fused_producers(instruction, kernel)
        return group or [self._producers[name] for name in outputs[:1] if name in self._producers]

    def _add_absorbed(self, blocked: list[list[Instruction]]) -> None:
        """A blocked convolution absorbs the sum and the activation after it, with no sign of that in its name."""
        positions = {instruction: position for position, group in enumerate(blocked) for instruction in group}
        for instruction in self._instructions.values():
            producers = [self._producers.get(name) for name in instruction.proto.input]
            known = [positions[producer] for producer in producers if producer in positions]
            if known and instruction not in self._assigned:
                positions[instruction] = max(known)
                blocked[max(known)].append(instruction)

    def _fused_producers(self, instruction: Instruction, kernel: NodeProto) -> list[Instruction | None]:
        if _is_blocked(kernel) and instruction.node.op == kernel.op_type:
            return []
        return [self._producers.get(name) for name in instruction.proto.input if name and name not in self._surviving]


def _is_blocked(kernel: NodeProto) -> bool:
    return kernel.domain == "com.microsoft.nchwc"


def _attribute_added_kernels(kernels: list[NodeProto], groups: list[list[Instruction]]) -> None:
    """A kernel that the optimiser added, such as a change of layout, belongs to the kernel that it serves."""
    readers: dict[str, list[Instruction]] = {}
    for kernel, group in zip(reversed(kernels), reversed(groups), strict=True):
        if not group:
            group += next((readers[name] for name in kernel.output if readers.get(name)), [])
        readers |= dict.fromkeys(filter(None, kernel.input), group)
    producers = {name: group for kernel, group in zip(kernels, groups, strict=True) for name in kernel.output}
    for kernel, group in zip(kernels, groups, strict=True):
        if not group and kernel.input:
            group += producers.get(kernel.input[0], [])

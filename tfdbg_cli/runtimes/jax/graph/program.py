"""Turns a jaxpr into named instructions. Calls are inlined, so only loops and branches keep a body."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jax.core import Atom, ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.jax import internals, primitives, stacks
from tfdbg_cli.runtimes.jax.arrays import Native, aval_of, is_array_type, to_value
from tfdbg_cli.runtimes.jax.phases import REMAT_SCOPE, Flow
from tfdbg_cli.runtimes.unique_names import UniqueNames
from tfdbg_cli.trace.model import Compute, Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value

Slot = int  # the place of one variable in the program
Path = tuple[int, ...]  # an equation's index, after the index and body number of each equation that holds it

_CALLS = {internals.JIT_PRIMITIVE.name, "closed_call", "core_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
_CALLS.add("custom_vjp_call_jaxpr")  # its name in JAX 0.6
_OPTAX = f"{os.sep}optax{os.sep}"


@dataclass(eq=False)
class Instruction:
    """How to compute one node."""

    node: Node
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    compute: Compute
    eqn: JaxprEqn | None = None  # None for a node that only passes an input on as a result
    view: bool = False  # `compute` only rearranges its input, and JAX takes no part
    flops: int | None = None
    bodies: Sequence[Block] = ()
    last_uses: list[Slot] = field(default_factory=list)  # its block's values that nothing reads after it

    @property
    def result_types(self) -> list[ShapedArray]:
        return [aval_of(var) for var in self.eqn.outvars] if self.eqn else []

    def reads(self) -> Iterator[Slot]:
        yield from self.inputs
        for body in self.bodies:
            yield from body.outputs
            for instruction in body.instructions:
                yield from instruction.reads()


@dataclass(eq=False)
class Block:
    """The function's own instructions, or those of one body of a loop or a branch."""

    jaxpr: ClosedJaxpr
    inputs: Sequence[Slot] = ()
    instructions: list[Instruction] = field(default_factory=list)
    outputs: Sequence[Slot] = ()
    collapsed: Node | None = None  # stands for a loop's whole body, in iterations that are shown as one node


@dataclass(frozen=True)
class Context:
    """Where an equation stands. Its own name stack and traceback are relative to this."""

    site: stacks.Site = ()
    scopes: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    path: Path = ()
    has_named_scope: bool = False

    def inside(self, source: SourceInfo) -> Context:
        named, transforms = internals.scopes_and_transforms(source.name_stack)
        site = stacks.site_of(source.traceback)
        if site and self.site and site[0][0] is self.site[0][0]:
            site = ()  # A cached jaxpr can hold the whole stack of the eager backward pass that first used it.
        has_named_scope = self.has_named_scope or bool(named)
        scopes = named if has_named_scope else stacks.module_classes(site)
        composite = stacks.composite_of(source.traceback)
        return Context(
            self.site + site,
            (*self.scopes, *scopes, *([composite] if composite else ())),
            (*self.transforms, *transforms),
            self.path,
            has_named_scope,
        )

    def in_function(self, name: str) -> Context:
        scope = name.strip("_<>")
        return self if self.scopes[-1:] == (scope,) else replace(self, scopes=(*self.scopes, scope))

    def name_for(self, op: str) -> str:
        return "/".join((*self.scopes, op + "_bwd" * (self.phase is Phase.BACKWARD)))

    @property
    def differentiated(self) -> bool:
        return "jvp" in self.transforms

    @property
    def phase(self) -> Phase:
        if "transpose" in self.transforms and REMAT_SCOPE not in self.scopes:
            return Phase.BACKWARD
        files = [code.co_filename for code, _ in self.site if _OPTAX in code.co_filename]
        return Phase.OPTIMIZER if files and not self.differentiated and "losses" not in files[0] else Phase.FORWARD


def bodies_of(eqn: JaxprEqn) -> dict[str, ClosedJaxpr]:
    """The jaxprs of a loop or a branch, by the scope that each is shown under."""
    op, params = eqn.primitive.name, eqn.params
    if op == "cond":
        return {f"branch_{number}": branch for number, branch in enumerate(params["branches"])}
    if op == "while":
        return {"cond": params["cond_jaxpr"], "body": params["body_jaxpr"]}
    return {"body": params["jaxpr"]} if op == "scan" else {}


def callee_of(eqn: JaxprEqn) -> Jaxpr | ClosedJaxpr | None:
    params = eqn.params
    if eqn.primitive.name not in _CALLS:
        return None
    callee: Jaxpr | ClosedJaxpr = params.get("jaxpr") or params.get("fun_jaxpr") or params["call_jaxpr"]
    return callee


def constant(value: Value) -> Tensor:
    return Tensor.of(str(value) if value.ndim == 0 else "constant", value, Role.CONSTANT)


class Program:
    """A jaxpr, ready to be replayed. Raises Unsupported if running it a second time would not be safe.

    `claim` makes a name unique. Pass the run's own when the program is only a part of a run.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        context: Context,
        input_names: Sequence[str],
        output_names: Sequence[str] = (),
        claim: Callable[[str], str] | None = None,
    ) -> None:
        self.names: list[str] = list(input_names)  # by slot
        self.constants: dict[Slot, Tensor] = {}
        self.captured: dict[
            Slot, tuple[Native, ShapedArray]
        ] = {}  # arrays that the function closes over, with their types
        self.nodes: list[Node] = []
        self.by_path: dict[Path, Node] = {}
        self.results_at: dict[Path, Sequence[Slot]] = {}  # of every equation, calls too
        self.flows: list[Flow] = []
        self.has_prints = False
        self._claim = claim or UniqueNames().claim
        self._instructions: list[Instruction] = []
        if claim is None:
            for name in (*input_names, *output_names):
                self._claim(name)
        self.main = self._block(jaxpr, range(len(input_names)), context)
        self._name_outputs(output_names)
        for instruction in self._instructions:
            instruction.node.inputs = [self.names[slot] for slot in instruction.inputs if slot not in self.constants]
            instruction.node.outputs = [self.names[slot] for slot in instruction.outputs]

    def _slot(self, name: str) -> Slot:
        self.names.append(name)
        return len(self.names) - 1

    def _constant(self, value: Value) -> Slot:
        tensor = constant(value)
        slot = self._slot(tensor.name)
        self.constants[slot] = tensor
        return slot

    def _block(self, jaxpr: ClosedJaxpr, inputs: Sequence[Slot], context: Context) -> Block:
        block = Block(jaxpr, inputs)
        block.outputs = self._inline(jaxpr, inputs, context, block)
        last = {
            slot: instruction
            for instruction in block.instructions
            for slot in (*instruction.outputs, *instruction.reads())
        }
        for slot in {slot for instruction in block.instructions for slot in instruction.outputs}.difference(
            block.outputs
        ):
            last[slot].last_uses.append(slot)
        return block

    def _inline(
        self, closed: Jaxpr | ClosedJaxpr, inputs: Sequence[Slot], context: Context, block: Block
    ) -> list[Slot]:
        jaxpr, consts = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())
        _require_arrays([*jaxpr.constvars, *jaxpr.invars])
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            slots[var] = self._slot(self._claim("captured"))
            self.captured[slots[var]] = array, aval_of(var)

        def read(atom: Atom) -> Slot:
            return self._constant(to_value(atom.val, aval_of(atom))) if isinstance(atom, Literal) else slots[atom]

        for index, eqn in enumerate(jaxpr.eqns):
            inner = replace(context.inside(eqn.source_info), path=(*context.path, index))
            operands = [read(atom) for atom in primitives.reorder(eqn, eqn.invars)]
            if (callee := callee_of(eqn)) is not None:
                inner = inner.in_function(eqn.params["name"]) if eqn.primitive is internals.JIT_PRIMITIVE else inner
                results = self._inline(callee, operands, replace(inner, path=(*inner.path, 0)), block)
            else:
                results = self._add_instruction(eqn, operands, inner, block)
            self.results_at[inner.path] = results
            slots.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add_instruction(self, eqn: JaxprEqn, operands: list[Slot], context: Context, block: Block) -> list[Slot]:
        op, kind = eqn.primitive.name, primitives.op_kind_of(eqn)
        _require_arrays(eqn.outvars)
        name = self._claim(context.name_for(op))
        node = Node(
            name,
            op,
            kind,
            attributes=primitives.attributes_of(eqn),
            axes=primitives.axes_of(eqn),
            transposed=primitives.transposed_of(eqn) or (False, False),
            phase=context.phase,
            stack=stacks.SiteStack(context.site),
        )
        count = len(eqn.outvars)
        outputs = [self._slot(name if count == 1 else f"{name}:{slot}") for slot in range(count)]
        if (exponent := primitives.exponent_of(eqn)) is not None:
            operands.append(self._constant(exponent))
        view = primitives.view_of(eqn)
        instruction = Instruction(node, operands, outputs, view or primitives.Application(eqn), eqn, view is not None)
        instruction.flops = primitives.flops_of(eqn)
        if kind is OpKind.CONTROL:
            self._add_bodies(instruction, eqn, context)
        else:
            self.flows.append(Flow(operands, outputs, node, context.differentiated))
            if eqn.effects:
                self._silence(instruction)
        self.by_path[context.path] = node
        self._append(instruction, block)
        return outputs

    def _append(self, instruction: Instruction, block: Block) -> None:
        block.instructions.append(instruction)
        self._instructions.append(instruction)
        self.nodes.append(instruction.node)

    def _silence(self, instruction: Instruction) -> None:
        """Keep a replay from repeating a print or a callback."""
        if instruction.outputs:
            raise Unsupported(
                f"{instruction.node.op} has side effects and a result, so a replay would have to repeat it."
            )
        instruction.compute, self.has_prints = lambda inputs: [], True

    def _add_bodies(self, instruction: Instruction, eqn: JaxprEqn, context: Context) -> None:
        bodies = []
        for number, (label, jaxpr) in enumerate(bodies_of(eqn).items()):
            scope = f"{instruction.node.name}/{label}"
            shared, own = _split_inputs(eqn, instruction.inputs, label)
            inputs = [self._slot(self._claim(f"{scope}/{name}")) for name, _ in own]
            self.flows += [Flow([source], [slot]) for (_, source), slot in zip(own, inputs, strict=True)]
            inner = replace(context, scopes=(scope,), path=(*context.path, number))
            body = self._block(jaxpr, [*shared, *inputs], inner)
            if label == "body":
                whole = [f"{scope}/iteration:{slot}" for slot in range(len(body.outputs))]
                body.collapsed = Node(f"{scope}/iteration", "iteration", outputs=whole, phase=context.phase)
                body.collapsed.stack = instruction.node.stack
                carried = [slot for (name, _), slot in zip(own, inputs, strict=True) if name.startswith("carry")]
                self.flows += [Flow([last], [first]) for last, first in zip(body.outputs, carried, strict=False)]
            if label != "cond":
                self.flows += [Flow([a], [b]) for a, b in zip(body.outputs, instruction.outputs, strict=True)]
            bodies.append(body)
        instruction.bodies = bodies

    def _name_outputs(self, wanted: Sequence[str]) -> None:
        """Rename each tensor that is returned after its result. An input that is returned gets a `return` node."""
        unnamed = {slot for instruction in self.main.instructions for slot in instruction.outputs}
        outputs = list(self.main.outputs)
        for position, name in enumerate(wanted):
            if outputs[position] in unnamed:
                unnamed.remove(outputs[position])
                self.names[outputs[position]] = name
                continue
            node = Node(self._claim("return"), "return", OpKind.RESHAPE)
            self._append(Instruction(node, [outputs[position]], [self._slot(name)], list, view=True), self.main)
            outputs[position] = len(self.names) - 1
        self.main.outputs = outputs


def _split_inputs(eqn: JaxprEqn, operands: Sequence[Slot], label: str) -> tuple[Sequence[Slot], list[tuple[str, Slot]]]:
    """A body's inputs: the slots that it shares with the outer code, then the name and first source of its own."""
    op, params = eqn.primitive.name, eqn.params
    if op == "cond":
        return operands[1:], []
    if op == "scan":
        shared, rest = operands[: params["num_consts"]], operands[params["num_consts"] :]
        carried = params["num_carry"]
    else:
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        shared, rest = operands[:middle] if label == "cond" else operands[middle:end], operands[end:]
        carried = len(rest)
    return shared, [(f"carry_{n}" if n < carried else f"slice_{n - carried}", slot) for n, slot in enumerate(rest)]


def _require_arrays(variables: Sequence[Var]) -> None:
    for var in variables:
        if not is_array_type(var.aval):
            raise Unsupported(f"it holds a value of type {var.aval}, which is not an array and cannot be replayed.")

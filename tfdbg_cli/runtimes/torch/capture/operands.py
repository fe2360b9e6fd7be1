"""The Tensor that each operand stands for: made in this run, changed through a view, or stored before it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from types import FrameType

import numpy as np
import torch

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.links import nonfinite_ancestry
from tfdbg_cli.runtimes.torch.capture import devices
from tfdbg_cli.runtimes.torch.capture.arrivals import Allocation, Arrival, fingerprint, function_of
from tfdbg_cli.runtimes.torch.capture.names import is_readable, variable_name
from tfdbg_cli.runtimes.torch.capture.reader import is_plainly_finite
from tfdbg_cli.runtimes.torch.capture.storage import Layout, StorageState, StorageTable, TorchTensor
from tfdbg_cli.runtimes.torch.internals import is_view
from tfdbg_cli.runtimes.torch.training.optimizer_step import OptimizerStep
from tfdbg_cli.runtimes.user_variables import locals_of
from tfdbg_cli.trace.model import Alias, Execution, Mark, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import all_finite

_STORING_KINDS = {OpKind.CONSTANT, OpKind.UNINITIALISED, OpKind.CAST, *MOVING_KINDS}
LARGE_BUFFER = 1 << 18  # elements


class Operands:
    """Finds or makes the Tensor that a native holds now, and names those that no op of this run made."""

    def __init__(self, builder: RunBuilder, optimizer_step: OptimizerStep) -> None:
        self.builder = builder
        self.uses_accelerator = False  # whether any tensor so far was on one
        self.storages = StorageTable()
        self._written_weights: dict[tuple[int, int], TorchTensor] = {}  # the newest version of each
        self.optimizer_step = optimizer_step
        self._graph_replay: Arrival | None = None  # the last replay of a CUDA graph, which may have written anywhere

    def tensor(self, native: torch.Tensor) -> TorchTensor:
        storage, layout = self.storages.locate(native)
        if storage.allocation:
            self.find_foreign_write(native, storage, layout)
        tensor = storage.current.get(layout) or self.add_unseen(native, storage, layout)
        if tensor.read_in_part:
            self.read_whole(tensor, native)
        return tensor

    def read_whole(self, tensor: TorchTensor, native: torch.Tensor | None) -> None:
        """Look at all of a buffer that was only read in part so far."""
        tensor.read_in_part = tensor.storage.is_read_in_part = False
        self.builder.look(tensor, native)
        if tensor.finite is False:
            # Only finite values were put in it on the way here, so the older versions held what it holds.
            pending = list(tensor.sources())
            for source in pending:
                if source.read_in_part:
                    source.read_in_part, source.finite = False, False
                    pending += source.sources()

    def add_unseen(self, native: torch.Tensor, storage: StorageState, layout: Layout) -> TorchTensor:
        """A Tensor for a layout that has none: it is read for the first time, or was written through a view."""
        last, aliases = storage.history(layout) if storage.current else (None, [])
        if not aliases:
            name, role = (storage.names or {}).get(layout) or self._name(native, storage, layout)
            return self._store(TorchTensor(self.builder.unique(name), role, storage, layout), native)
        if last:
            tensor = TorchTensor(last.name, last.role, storage, layout)
            tensor.version, tensor.gradient_of = last.version + 1, last.gradient_of
        else:
            name, _ = (storage.names or {}).get(layout) or (aliases[-1].tensor.name + ".view", None)
            tensor = TorchTensor(self.builder.unique(name), Role.COMPUTED, storage, layout)
        tensor.aliases = aliases
        if storage.links and not last and (link := storage.link(layout)):
            tensor.aliases = [*aliases, link.alias(tensor)]
        storage.current[layout], tensor.write = tensor, tensor.overwrite
        self.builder.run.tensors.append(tensor)
        if storage.is_read_in_part and all(alias.tensor.finite is not False for alias in tensor.aliases):
            tensor.read_in_part = native.numel() >= LARGE_BUFFER
        if native.is_cpu and is_plainly_finite(native, layout):
            tensor.finite = True
        elif storage.uninitialised and not tensor.read_in_part:
            self.mark_if_uninitialised(tensor, native, tensor.sources())
        self.builder.look(tensor, native)
        return tensor

    def _store(self, tensor: TorchTensor, native: torch.Tensor, now: bool = True) -> TorchTensor:
        storage = tensor.storage
        storage.current[tensor.layout] = tensor
        if self.builder.reporting:
            tensor.write = tensor.overwrite
        link = storage.link(tensor.layout) if storage.links else None
        if storage.is_read_in_part and not storage.links:
            tensor.read_in_part = native.numel() >= LARGE_BUFFER
        if storage.uninitialised and not (link or tensor.read_in_part):
            self.mark_if_uninitialised(tensor, native, ())
        in_optimizer = self.optimizer_step.optimizer is not None
        if in_optimizer and storage.was_finite and not native.requires_grad and storage.is_weight:
            tensor.finite = True  # an optimizer's state, which nothing else writes to
        arrival = storage.arrival
        if devices.is_on_accelerator(native):
            self.uses_accelerator, arrival = True, arrival or self._graph_replay
        self.builder.stored(tensor, native if now or link or arrival else None, link)
        if arrival and tensor.finite is False and not link:
            node = arrival.node(self.builder.unique(arrival.op), native)
            self.builder.add(Execution(node, (), [tensor]), (), [native])
        elif arrival and storage.is_weight:
            storage.arrival = None  # an untraced update may write to it from here on
        return tensor

    def arrived(self, native: torch.Tensor, arrival: Arrival) -> None:
        """Say where a tensor's elements have just come from. They are checked when an op first reads them."""
        storage, _ = self.storages.locate(native)
        storage.forget()
        storage.arrival, storage.allocation, storage.links = arrival, None, None
        storage.uninitialised = storage.was_finite = storage.is_read_in_part = False

    def graph_replayed(self, replay: Arrival) -> None:
        """Any tensor on a device may have been written, so each is checked again when it is next read."""
        self._graph_replay = replay
        self.storages.catch_up()
        for storage in self.storages:
            untyped = storage()
            if untyped is not None and untyped.device.type != "cpu":
                storage.forget()
                storage.uninitialised = storage.was_finite = storage.is_read_in_part = False
                storage.allocation = None

    def allocated(self, node: Node, native: torch.Tensor, caller: FrameType) -> None:
        """Begin to look for a foreign kernel's write to new memory. `caller` is the frame that asked for it."""
        storage, layout = self.storages.locate(native)
        if layout[1] is None or not native.is_floating_point() or native.is_meta:
            return
        untyped, code, inputs = native.untyped_storage(), caller.f_code, []
        if code.co_argcount:
            variables = locals_of(caller)
            arguments = map(variables.get, code.co_varnames[: code.co_argcount])
            inputs = [self._as_input(argument) for argument in arguments if is_readable(argument)]
        storage.allocation = Allocation(node, fingerprint(untyped), untyped.nbytes(), function_of(caller), inputs)

    def _as_input(self, native: torch.Tensor) -> TorchTensor:
        storage, layout = self.storages.locate(native)
        return storage.current.get(layout) or self.add_unseen(native, storage, layout)

    def find_foreign_write(self, native: torch.Tensor, storage: StorageState, layout: Layout) -> None:
        """Before an allocation is read, see whether its bytes have changed, and if so add the kernel that did it."""
        allocation, untyped = storage.allocation, native.untyped_storage()
        if allocation is None or untyped.nbytes() != allocation.size or storage.is_weight:
            storage.allocation = None
        elif (now := fingerprint(untyped)) != allocation.fingerprint:
            whole = next((tensor for tensor in storage.current.values() if tensor.producer), None)
            held = whole.native() if whole else None
            if whole and held is not None:
                native, layout = held, whole.layout
            self._add_foreign_write(native, storage, layout, allocation.node, allocation.call, allocation.inputs)
            # Some other function may make the next write, if the program uses this memory again.
            storage.allocation = Allocation(allocation.node, now, allocation.size)

    def _add_foreign_write(
        self,
        native: torch.Tensor,
        storage: StorageState,
        layout: Layout,
        near: Node,
        call: str | None,
        inputs: Sequence[Tensor],
    ) -> TorchTensor:
        """`near` is the last op that is known to have touched the memory. It gives the scope and the line."""
        op = call or "foreign_kernel"
        name = self.builder.unique(near.name[: near.name.rfind("/") + 1] + op)
        attributes = {"arrives_from": "kernel", **({"call": call} if call else {})}
        node = replace(near, name=name, op=op, kind=OpKind.OTHER, attributes=attributes, axes=None, former_name=None)
        storage.forget()
        storage.uninitialised = False
        tensor = storage.current[layout] = TorchTensor(name, Role.COMPUTED, storage, layout)
        tensor.write = tensor.overwrite
        held = [source.native() if isinstance(source, TorchTensor) else None for source in inputs]
        self.builder.add(Execution(node, list(inputs), [tensor]), held, [native])
        return tensor

    def mark_if_uninitialised(self, tensor: Tensor, native: torch.Tensor, sources: Iterable[Tensor]) -> None:
        """For memory from `empty` that was only moved, or written in part: a NaN in it may be left-over bytes."""
        can_be_nan = native.dtype.is_floating_point or native.dtype.is_complex
        if (
            can_be_nan
            and all(source.finite is not False for source in sources)
            and not self.builder.reader.finite(native)
        ):
            tensor.marks |= Mark.UNINITIALISED

    def _name(self, native: torch.Tensor, storage: StorageState, layout: Layout) -> tuple[str, Role]:
        if (optimizer := self.optimizer_step.optimizer) is not None:
            self._name_optimizer_state(optimizer)
            if known := (storage.names or {}).get(layout):
                return known
        if storage.is_weight and storage.names:
            return next(iter(storage.names.values()))[0] + ".view", Role.WEIGHT
        is_weight = native.requires_grad and native.is_leaf
        named = (
            variable_name(native) or ("parameter" if is_weight else "tensor"),
            Role.WEIGHT if is_weight else Role.FEED,
        )
        storage.names = {layout: named}
        storage.is_weight, storage.is_guessed = is_weight, True
        return named

    def _name_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        for weight, state in optimizer.state.items():
            if isinstance(weight, torch.Tensor) and isinstance(state, dict):
                for key, native in state.items():
                    if isinstance(native, torch.Tensor):
                        self.name(native, f"{self.name_of(weight)}.{key}", Role.WEIGHT)

    def name_of(self, weight: torch.Tensor) -> str:
        storage, layout = self.storages.peek(weight)
        known = (storage.names or {}).get(layout)
        return known[0] if known else "parameter"

    def name(self, native: torch.Tensor, name: str, role: Role) -> None:
        """Say what later runs are to call a stored tensor."""
        storage, layout = self.storages.peek(native)
        if role is Role.WEIGHT and not storage.is_weight and self.storages.is_behind(native, storage):
            self.storages.catch_up()  # the ops so far did not see a weight
        if storage.names is None:
            storage.names = {}
        storage.names[layout] = name, role
        storage.is_weight |= role is Role.WEIGHT

    def name_saved_tensors(self) -> None:
        """Let the tensors that autograd saved keep their names in a backward pass that is a later run."""
        for storage in self.storages:
            if storage.is_weight:
                continue
            for layout, tensor in storage.current.items():
                name = f"{tensor.name}.saved" if tensor.producer else tensor.name
                storage.names, storage.is_guessed = {layout: (name, Role.FEED), **(storage.names or {})}, True

    def declare(self, native: torch.Tensor, name: str, role: Role) -> TorchTensor:
        """Add an argument or a weight of the coming call. It is checked now if the run has started, else at start."""
        storage, layout = self.storages.peek(native)
        is_known = role is Role.WEIGHT and not storage.is_guessed and layout in (storage.names or ())
        is_settled = is_known and (layout in storage.current or storage.pending is None)
        if not is_settled and self.storages.is_behind(native, storage):
            self.storages.catch_up()
        if storage.allocation and role is Role.FEED:
            self.find_foreign_write(native, storage, layout)
        earlier = storage.current.get(layout)
        if is_known and storage.names:
            name = storage.names[layout][0]
        elif role is Role.WEIGHT:
            self.name(native, name, role)
            storage.is_guessed = False
        if earlier is None and storage.current:
            earlier = self.add_unseen(native, storage, layout)
        if earlier is None:
            tensor = TorchTensor(self.builder.unique(name), role, storage, layout)
            return self._store(tensor, native, now=self.builder.started)
        if is_known or earlier.name == name or (role is Role.FEED and (storage.is_weight or earlier.role is role)):
            return earlier
        return self._rename(earlier, native, name, role)

    def as_weight(self, tensor: TorchTensor, native: torch.Tensor) -> TorchTensor:
        """A tensor that the program made and then set to require a gradient is a weight, though no module has it."""
        tensor.may_be_weight = False
        if not native.is_leaf or is_view(native) or tensor.storage.is_weight:
            return tensor
        return self._rename(tensor, native, *self._name(native, tensor.storage, tensor.layout))

    def overwritten(self, storage: StorageState, layout: Layout) -> Tensor | None:
        """What an op that does not read its target has written over, for its name and version."""
        if layout in (storage.outdated or ()) and storage.outdated:
            return storage.outdated[layout][0]
        named = (storage.names or {}).get(layout)
        return TorchTensor(*named, storage, layout) if named else None

    def _rename(self, earlier: TorchTensor, native: torch.Tensor, name: str, role: Role) -> TorchTensor:
        """Turn a tensor that an earlier op of this run made into a feed or a weight."""
        tensor = TorchTensor(self.builder.unique(name), role, earlier.storage, earlier.layout)
        tensor.finite, tensor.stats, tensor.read_in_part = earlier.finite, earlier.stats, earlier.read_in_part
        tensor.cached_value, tensor.marks = earlier.cached_value, earlier.marks
        # A weight that was only filled or copied is itself to blame for what it holds.
        producers = (ancestor.producer for ancestor in nonfinite_ancestry([earlier]))
        if role is Role.FEED or any(producer and producer.node.kind not in _STORING_KINDS for producer in producers):
            tensor.aliases = [Alias(earlier)]
        earlier.successor = earlier.storage.current[earlier.layout] = tensor
        tensor.write = tensor.overwrite
        self.builder.stored(tensor, native)
        return tensor

    def note_weight_written(self, tensor: TorchTensor) -> None:
        self._written_weights[tensor.storage.key, tensor.layout[2]] = tensor

    def take_written_weights(self) -> list[TorchTensor]:
        """The weights that were written in place since the last call, and still hold what was written."""
        written, self._written_weights = self._written_weights, {}
        return [tensor for tensor in written.values() if tensor.is_current()]

    def note_untraced_update(self, *weights: torch.Tensor) -> None:
        """Give a new version to weights that were written unwatched, and are known to be finite."""
        for storage, layout in map(self.storages.locate, weights):
            if old := storage.current.get(layout):
                tensor = TorchTensor(old.name, Role.WEIGHT, storage, layout)
                tensor.version, tensor.finite, old.write = old.version + 1, True, None
                storage.forget()
                storage.current[layout] = tensor
            else:
                storage.forget()

    def recheck(self, tensor: TorchTensor, native: torch.Tensor) -> TorchTensor:
        """The same tensor, or a new one if a foreign kernel, numpy or another thread made it non-finite."""
        if tensor.read_in_part:
            self.read_whole(tensor, native)
            return tensor
        if not (tensor.finite and native.is_floating_point()) or self.builder.reader.finite(native):
            return tensor
        if not tensor.is_current() or tensor.storage.is_padded:
            return tensor
        if tensor.producer and not tensor.storage.is_weight:
            return self._add_foreign_write(native, tensor.storage, tensor.layout, tensor.producer.node, None, ())
        tensor.storage.forget()
        return self.add_unseen(native, tensor.storage, tensor.layout)


@lru_cache(maxsize=1024, typed=True)
def constant(number: bool | int | float | complex) -> Tensor:
    value = np.asarray(float(number) if isinstance(number, int) and abs(number) >= 1 << 63 else number)
    tensor = Tensor.of(repr(number), value, Role.CONSTANT)
    tensor.finite = all_finite(value)
    return tensor

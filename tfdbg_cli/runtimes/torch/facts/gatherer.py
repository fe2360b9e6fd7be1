"""Turns what the tracer and a few more patches see into a job's facts."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tfdbg_cli.runtimes.patching import Decorator, Function, patch_function
from tfdbg_cli.runtimes.torch.capture.names import is_readable, named_tensors
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.values import to_sample
from tfdbg_cli.runtimes.torch.facts.graphs import Graphs
from tfdbg_cli.runtimes.torch.facts.weights import Weights, weights_of
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.trace import facts
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack
from tfdbg_cli.trace.source import Stack

_CONVERT = "_apply"  # the method of Module behind `to`, `half`, `cuda` and the like
_DROPOUTS = (torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.Dropout3d, torch.nn.AlphaDropout)
_MOST_LOADED_ARRAYS = 2000


@contextmanager
def gathering(tracer: ThreadTracer, job: facts.JobFacts) -> Iterator[None]:
    gatherer = tracer.listener = _Gatherer(tracer, job)
    job.describers.append(gatherer.describe)
    with ExitStack() as undo:
        undo.callback(gatherer.graphs.stop_searching)
        for owner, name, decorator in gatherer.replacements():
            patch_function(undo, owner, name, decorator)
        yield


class _Gatherer:
    """The tracer's listener."""

    def __init__(self, tracer: ThreadTracer, job: facts.JobFacts) -> None:
        self.graphs = Graphs()
        self._tracer, self._events = tracer, job.events
        self._thread = threading.get_ident()
        self._weights = Weights(tracer.operands.storages)
        self._modes = WeakIdKeyDictionary()  # where each module's mode was last set
        self._unapplied: list[ref[torch.Tensor]] = []  # the weights of the last backward pass, until a step
        self._cleared_at: Stack | None = None
        self._described_run = 0

    def describe(self, tensor: Tensor) -> facts.WeightFacts | None:
        if self._described_run != self._tracer.builder.run.number:
            self._described_run = self._tracer.builder.run.number
            self._weights.refresh()
        described: facts.WeightFacts | None = self._tracer.safely(self._weights.describe, tensor)
        return described

    def op_starting(self, op: Op, args: Sequence[Any], caller: FrameType | None) -> None:
        tracer = self._tracer
        if op.writes:
            is_copy = op.kind is OpKind.CAST or op.is_collective
            if is_copy or tracer.segmenter.is_past_backward:
                written = tensors_in([args[index] for index in op.writes if index < len(args)])
                self._weights.overwritten(written, is_copy)
            if op.base_name == "zero" and self._unapplied:
                self._note_clearing()
        elif op.kernel == "detach" and not tracer.backward_depth and args[0].requires_grad:
            self._note_detach(args[0], caller)
        if self.graphs.is_searching and not (tracer.backward_depth or op.is_event):
            self.graphs.op_starting(tensors_in(args), caller)

    def model_called(self, module: torch.nn.Module, name: str) -> None:
        self._weights.add(module.parameters())
        self._weights.refresh()
        has_modes = any(
            (isinstance(layer, _DROPOUTS) and layer.p > 0) or vars(layer).get("track_running_stats")
            for layer in module.modules()
        )
        position = len(self._tracer.builder.run.executions)
        self._events.append(
            facts.ModelCalled(name, capture_stack(), module.training, self._modes.get(module), has_modes, position)
        )

    def backward_starting(self, roots: Sequence[torch.Tensor]) -> None:
        self._report_if_gone(by_optimizer=False)
        self._events.append(self.graphs.backward_starting(roots, self._tracer.segmenter.position[1] or 0))

    def backward_ended(self) -> None:
        leaves = list(self._tracer.backward.leaves.values())
        self._weights.add(leaves)
        self._weights.backward_ended(leaves)
        self._weights.refresh()
        self._unapplied, self._cleared_at = [], None
        if any(map(_has_gradient, leaves)):
            self._unapplied = list(map(ref, leaves))
            self._events.append(facts.BackwardEnded(capture_stack()))

    def optimizer_starts(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer_seen(optimizer)
        known: facts.OptimizerFacts = self._weights.optimizers[optimizer]
        known.steps += 1
        self._weights.note_holder(optimizer, known)
        rates = [group.get("lr") for group in optimizer.param_groups]
        known.rate = max((float(rate) for rate in rates if rate is not None), default=None)
        if any(weight.grad is not None and _has_gradient(weight) for weight in weights_of(optimizer)):
            self._unapplied = []
            self._events.append(facts.GradientsApplied())
        else:
            self._report_if_gone(by_optimizer=True)

    def _report_if_gone(self, by_optimizer: bool) -> None:
        weights = [weight for reference in self._unapplied if (weight := reference()) is not None]
        if weights and not any(map(_has_gradient, weights)):
            self._unapplied = []
            self._events.append(facts.GradientsGone(self._cleared_at, capture_stack(), by_optimizer))

    def _note_clearing(self, *_: object) -> None:
        self._cleared_at = capture_stack()

    def _note_detach(self, native: torch.Tensor, caller: FrameType | None) -> None:
        tensor = self._tracer.operands.storages.known(native) if is_readable(native) else None
        if tensor is None:
            return
        stack = capture_stack(caller)
        made_at = tensor.producer.node.stack if tensor.producer else None
        # Autograd itself detaches an op's output, to save it for the backward pass.
        if not (isinstance(made_at, RawStack) and made_at.site() == stack.site()):
            self._events.append(facts.GradientStopped(tensor.name, stack))

    def _optimizer_seen(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in self._weights.optimizers:
            self._events.append(facts.OptimizerMade(self._weights.optimizer_made(optimizer)))

    def _mode_set(self, module: torch.nn.Module, *_: object) -> None:
        self._modes[module] = capture_stack()

    def _replicated(self, *_: object) -> None:
        self._events.append(facts.ModelReplicated(capture_stack()))

    def _file_loaded(self, loaded: object) -> None:
        natives = [native for _, native in islice(named_tensors("", loaded), _MOST_LOADED_ARRAYS)]
        floats = [native for native in natives if native.is_floating_point() and native.layout is torch.strided]
        self._events.append(facts.ArraysLoaded([((*one.shape,), to_sample(one)) for one in floats], capture_stack()))

    def replacements(self) -> list[tuple[object, str, Decorator]]:
        module, optimizer = torch.nn.Module, torch.optim.Optimizer
        return [
            (module, "register_parameter", self._before(self._weights.registering)),
            (module, "train", self._before(self._mode_set)),
            (module, "zero_grad", self._before(self._note_clearing)),
            (module, _CONVERT, self._converting),
            (module, "load_state_dict", self._loading_weights),
            (optimizer, "add_param_group", self._before(self._optimizer_seen)),
            (optimizer, "zero_grad", self._before(self._note_clearing)),
            (torch.nn.parallel.DistributedDataParallel, "__init__", self._before(self._replicated)),
            (torch, "load", self._loading_file),
        ]

    def _note(self, action: Callable[..., object], *arguments: object) -> Any:
        if self._tracer.busy or threading.get_ident() != self._thread:
            return None
        return self._tracer.safely(action, *arguments)

    def _before(self, note: Callable[..., None]) -> Decorator:
        def decorate(original: Function) -> Function:
            def noted(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_dynamo_compiling():
                    self._note(note, *args, *kwargs.values())
                return original(*args, **kwargs)

            return noted

        return decorate

    def _converting(self, original: Function) -> Function:
        def convert(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            before = self._note(self._weights.before_conversion, module)
            result = original(module, *args, **kwargs)
            self._note(self._weights.after_conversion, before or ())
            return result

        return convert

    def _loading_weights(self, original: Function) -> Function:
        def load(module: torch.nn.Module, state_dict: Mapping[str, object], *args: Any, **kwargs: Any) -> Any:
            is_mapping = isinstance(state_dict, Mapping)
            own = self._note(self._weights.before_load, module, state_dict) if is_mapping else None
            result = original(module, state_dict, *args, **kwargs)
            self._note(self._weights.after_load, module, own or ())
            return result

        return load

    def _loading_file(self, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            loaded = original(*args, **kwargs)
            self._note(self._file_loaded, loaded)
            return loaded

        return load


def _has_gradient(weight: torch.Tensor) -> bool:
    """Whether it has one that is not all zeros. A gradient that cannot be read counts."""
    gradient = weight.grad
    if gradient is None:
        return False
    if not is_readable(gradient) or gradient.layout is not torch.strided:
        return True
    return bool(to_sample(gradient).any() or gradient.any())

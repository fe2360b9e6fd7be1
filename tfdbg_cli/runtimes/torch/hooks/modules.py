"""Follows one thread into and out of its modules. Each opens a scope, and an outermost one may begin a run."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from tfdbg_cli.runtimes.steps.segmenter import Stage
from tfdbg_cli.runtimes.torch.capture.names import Root, named_arguments, named_tensors
from tfdbg_cli.runtimes.torch.deferral.pattern import SET_UP, Event
from tfdbg_cli.runtimes.torch.internals import MODULE_CALL_CODE
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.trace.model import Role
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack, program_frame


class ModuleCalls:
    """Call `enter` before a module's call, and `leave` after it."""

    def __init__(self, tracer: ThreadTracer) -> None:
        # Each module with its root if it is outermost, whether it counts as a model, and whether it has a scope.
        self.open: list[tuple[torch.nn.Module, Root | None, bool, bool]] = []
        self._tracer = tracer
        self._forward_stack: RawStack | None = None  # the newest op's, until a module is called or returns

    def stack_of(self, caller: FrameType | None) -> RawStack:
        """As `capture_stack`. One call in a module's `forward` often makes several ops, which share its stack."""
        last = self._forward_stack
        if caller is None or (outer := caller.f_back) is None or outer.f_code is not MODULE_CALL_CODE:
            return capture_stack(caller)
        if last is None or last[1] != caller.f_lasti or last[0] is not caller.f_code:
            last = self._forward_stack = capture_stack(caller)
        return last

    def enter(self, module: torch.nn.Module, args: Any, kwargs: Any, caller: FrameType) -> None:
        """`caller` is the frame that called the module."""
        tracer, self._forward_stack = self._tracer, None
        root, is_model = None, True
        if not (tracer.module_depth or tracer.backward_depth):
            stack = capture_stack(caller)
            root, is_model = tracer.safely(self._before_outermost, module, args, kwargs, stack) or (None, True)
            if tracer.pattern:
                tracer.pattern.hear(Event(id(module) if root else SET_UP, stack, torch.is_grad_enabled(), is_model))
        self.open.append((module, root, is_model, tracer.names.enter(module, root, program_frame(caller))))
        tracer.module_depth += is_model

    def leave(self, results: Sequence[object]) -> None:
        """`results` holds what the module returned, or nothing if it raised."""
        tracer, self._forward_stack = self._tracer, None
        module, root, is_model, scoped = self.open.pop()
        tracer.module_depth -= is_model
        tracer.names.leave(scoped)
        if results and root and tracer.in_script:
            tracer.safely(self._after_outermost, module, results[0], is_model)

    def _before_outermost(
        self, module: torch.nn.Module, args: Any, kwargs: Any, stack: RawStack
    ) -> tuple[Root | None, bool]:
        """The module's root, and whether it is a model. A loss or a transform is treated as top-level code."""
        tracer, site = self._tracer, stack.site()
        if tracer.sites.is_setup(site, stack):  # a constructor may call a layer, to learn its output's shape
            return None, False
        root = tracer.names.root(module)
        weights = tracer.names.scan_weights(root) if root.name else []
        if any(type(native) is not torch.Tensor for _, native in weights):  # parameters, not only buffers
            tracer.model_made()
        elif tracer.has_models and root.name:
            for name, native in weights:
                tracer.operands.name(native, name, Role.WEIGHT)
            return root, False
        in_closure = tracer.optimizer_step.in_closure
        if not in_closure:
            tracer.optimizer_step.end()  # a step that raised has not reported its end
        if not tracer.in_script:
            if root.name:  # the wrapper has reported the wrapped module itself
                tracer.reporter.module_called_in_wrapper(module)
            if tracer.builder.watching:
                for name, native in weights:
                    tracer.operands.declare(native, name, Role.WEIGHT)
            return root, True
        feeds = named_arguments(module.forward, args, kwargs)
        event = tracer.reporter.module_call(module, site, feeds)
        if not in_closure and tracer.segmenter.ends_run(event):
            tracer.finish()
        is_training = event.records_graph and event.training_mode and tracer.reporter.trains
        tracer.segmenter.report(event)
        tracer.start("training step" if is_training else f"{root.name}()", feeds, weights)
        if tracer.listener:
            tracer.listener.model_called(module, root.name)
        return root, True

    def _after_outermost(self, module: torch.nn.Module, result: object, is_model: bool) -> None:
        tracer, named_outputs = self._tracer, list(named_tensors("output", result))
        tracer.figures.outputs_seen(module, named_outputs)
        outputs = [native for _, native in named_outputs]
        tracer.results.use_all(outputs)
        tracer.results.use_replaced(tracer.all_weights())
        if is_model and not tracer.optimizer_step.in_closure:
            tracer.reporter.module_returned(outputs)
            if tracer.segmenter.stage is Stage.INFERRED and tracer.results.any_nonfinite():
                tracer.finish()

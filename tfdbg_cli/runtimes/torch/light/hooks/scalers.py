"""Patches on GradScaler. Its calls cannot be repeated, so the tape gets what they do to the loss and the gradients."""

import sys
from typing import Any

import torch
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling

from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.hooks.patches import Replacement
from tfdbg_cli.runtimes.torch.light.checks.edges import Edge
from tfdbg_cli.runtimes.torch.light.hooks.mode import TapingMode, listening_mode
from tfdbg_cli.runtimes.torch.light.internals import forget_step, scale_of
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.watcher import Watcher

_SCALE = Callee("scale", CallKind.COMPUTES)
_UNSCALE = Callee("unscale_", CallKind.SCALES_GRADIENTS)


def _mode_for(scaler: GradScaler) -> TapingMode | None:
    return listening_mode() if not is_dynamo_compiling() and scaler.is_enabled() else None


def _scaling(original: Function) -> Function:
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        if (mode := _mode_for(scaler)) is None:
            return original(scaler, outputs)
        scaled = mode.tape(_SCALE, original, (scaler, outputs), {}, sys._getframe(1))
        mode.safely(_note_loss, mode.watcher, scaler, outputs, scaled)
        return scaled

    return scale


def _note_loss(watcher: Watcher, scaler: GradScaler, losses: Any, scaled: Any) -> None:
    """What counts is the loss before scaling, since the scale alone may make it overflow."""
    step = watcher.runs.step
    step.scaler = scaler
    watcher.tracer.results.note_loss_scaler()
    for loss in tensors_in(losses):
        step.probe(Edge.LOSS if loss.numel() == 1 else Edge.OUTPUT, None, loss)
    step.probed.update(id(step.tape.source_of(native)) for native in tensors_in(scaled))


def _unscaling(original: Function) -> Function:
    def unscale_(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> Any:
        if (mode := _mode_for(scaler)) is None:
            return original(scaler, optimizer)
        calls = [original]

        def first_or_again(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> Any:
            return (calls.pop() if calls else _unscale_again)(scaler, optimizer)

        return mode.tape(_UNSCALE, first_or_again, (scaler, optimizer), {}, sys._getframe(1))

    return unscale_


def _unscale_again(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> None:
    scale = scale_of(scaler)
    assert scale is not None
    with torch.no_grad():
        factor = scale.double().reciprocal().float()
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad.mul_(factor.to(weight.grad.device))


def _stepping(original: Function) -> Function:
    def step(scaler: GradScaler, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The scaler may never call the optimizer, so the step is checked first."""
        if mode := _mode_for(scaler):
            runs = mode.watcher.runs
            mode.safely(runs.check_before_update, optimizer)
            if runs.step.is_dropped:
                return None
        return original(scaler, optimizer, *args, **kwargs)

    return step


def _updating(original: Function) -> Function:
    def update(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        if (mode := _mode_for(scaler)) is None:
            original(scaler, *args, **kwargs)
            return
        if mode.watcher.runs.step.is_dropped:
            forget_step(scaler)
        else:
            place = mode.lift()
            try:
                mode.watcher.call_untaped(original, (scaler, *args), kwargs, sys._getframe(1))
            finally:
                mode.lower(place)
        mode.safely(mode.watcher.updates.scaler_updated)

    return update


REPLACEMENTS: list[Replacement] = [
    (GradScaler, "scale", _scaling),
    (GradScaler, "unscale_", _unscaling),
    (GradScaler, "step", _stepping),
    (GradScaler, "update", _updating),
]

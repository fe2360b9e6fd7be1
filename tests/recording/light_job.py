"""A training job with no framework, which reports light runs as an adapter would."""

from tfdbg_cli.trace.health import StepHealth, is_sampled_step, total_norm
from tfdbg_cli.trace.run import Capability, Run, RunKind, Runtime

RUNTIME = Runtime("toy", Capability.NONE)


def light_steps(observer, steps, weights=2, loss=lambda step: 1 / step):
    """Weight i's gradient norm at step s is i + s / 1000. Runs are numbered from 1, whatever the first step is."""
    names = tuple(f"layers.{index}.weight" for index in range(weights))
    for step in steps:
        run = Run(RUNTIME, label="training step", kind=RunKind.TRAINING, step=step, light=True)
        observer.run_starting(run)
        norms = [index + step / 1000 for index in range(weights)]
        run.health = StepHealth(loss(step), 0.01, total_norm(norms), names, norms)
        if is_sampled_step(step):
            run.health.weight_norms = dict.fromkeys(names, 2.0)
        run.finished = True
        observer.run_finished(run)
        if is_sampled_step(step):  # as on an accelerator, this figure comes late
            run.health.update_ratios = dict.fromkeys(names, 0.001)

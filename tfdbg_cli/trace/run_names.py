"""What screens call a run. A person counts in training steps, so the run's number is given only where it differs."""

from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run, RunKind


def name_in_job(number: int, kind: RunKind, step: int | None) -> str:
    """`step 7`, `step 7 (run #13)`, `evaluation after step 7 (run #14)` or `run #3`."""
    if step is None or kind is RunKind.INFERENCE:
        return f"run #{number}"
    if kind is RunKind.EVALUATION:
        return f"evaluation after step {step} (run #{number})"
    return f"step {step}" if step == number else f"step {step} (run #{number})"


def run_name(run: Run) -> str:
    return name_in_job(run.number, run.kind, run.step)


def run_name_of(execution: Execution, shown: Run) -> str:
    """The name of an execution's run. What reaches the shown run from an earlier one was left there by training."""
    kind = shown.kind if execution.run_number == shown.number else RunKind.TRAINING
    return name_in_job(execution.run_number, kind, execution.step)

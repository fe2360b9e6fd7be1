"""The screen that `why` shows for a step whose loss or gradient norm has left its band."""

import math
from collections.abc import Sequence

from tfdbg_cli.analysis.health.spikes import Spike, SpikeFinding
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.watch.health_curves import trend_line
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.run import Run

_MOST_STEPS = 40
_MOST_WEIGHTS = 3


def spike_symptom(finding: SpikeFinding) -> str:
    return f"spike in the {finding.spikes[0].figure.words}"


def spike_lines(finding: SpikeFinding, run: Run, screen: Screen) -> list[RichLine]:
    figures = " and the ".join(spike.figure.words for spike in finding.spikes)
    lines = wrapped(f"The {figures} spiked at step {run.step}.", screen, style=Style.ERROR)
    for spike in finding.spikes:
        lines += [*wrapped(spike.cause.text, screen, 2, Style.BOLD), _curve(spike, screen)]
    if run.health:
        lines += pack_lines(_largest_gradients(run.health), screen, 2)
    lines += pack_lines([link("[health]", "health")], screen, 2)
    return lines + [line for note in finding.notes for line in wrapped(note, screen, style=Style.WARNING)]


def _curve(spike: Spike, screen: Screen) -> RichLine:
    """The last steps and the spike. The scale ends at the band's limit, or else a tall spike would flatten the rest."""
    earlier = spike.earlier[-max(min(_MOST_STEPS, screen.width - 40), 5) :]
    lowest = min(0, *earlier)
    bars = trend_line([value - lowest for value in (*earlier, spike.band.limit)], len(earlier) + 1)[:-1]
    return RichLine("  ", dim(f"last {len(earlier)} steps "), bars, Span(f"█ {number(spike.value)}", Style.ERROR))


def _largest_gradients(health: StepHealth) -> Sequence[str | Span]:
    norms = [(norm, name) for norm, name in zip(health.grad_norms, health.names, strict=True) if math.isfinite(norm)]
    largest = [f"{name} {number(norm)}" for norm, name in sorted(norms, reverse=True)[:_MOST_WEIGHTS]]
    return [dim("Largest gradients:"), *largest] if largest else []

"""The screen that names what made a NaN, an Inf or an exception."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfdbg_cli.analysis.findings import CauseCode, Finding, Harmless, Hop, NonFinite, Origin, Verdict
from tfdbg_cli.analysis.health.spikes import SpikeFinding
from tfdbg_cli.analysis.origin.causes import operands_at
from tfdbg_cli.analysis.origin.elements import count_of, holds
from tfdbg_cli.analysis.origin.search import explain_tensor
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.names import counted, format_index
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import LastTensorSlice
from tfdbg_cli.handlers.explain.spike import spike_lines, spike_symptom
from tfdbg_cli.handlers.render.formatting import (
    iteration_label,
    node_link,
    number,
    source_link,
    tensor_link,
    tensor_reference,
)
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.tensor_columns import tensor_rows
from tfdbg_cli.shell.declare import command
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Execution, Phase, Tensor
from tfdbg_cli.trace.ops.details import arrival_of, compiler_of, fused_nodes, kernel_of
from tfdbg_cli.trace.run import Capability, Run
from tfdbg_cli.trace.run_names import run_name, run_name_of
from tfdbg_cli.trace.values import is_inexact, widened

_MOST_OPERANDS = 5
_PATH_ENDS = 3  # nodes shown at each end of a long path
_MOST_HARMLESS = 4
_MOST_UNSEEN = 3
_NAME_WIDTH = 48
_OVERFLOWS = (CauseCode.OVERFLOW, CauseCode.SWALLOWED_OVERFLOW)


class Explained(NamedTuple):
    """A finding with what is needed to show it."""

    finding: Finding
    run: Run | None
    subject: str  # what was checked, such as "the results"


@command(family="Explain")
def why(debugger: Debugger, screen: Screen, tensor: LastTensorSlice | None = None) -> Output:
    """Name the op, weight or feed that made the NaN or Inf in the results, or in TENSOR, or the op that raised.

    An Inf that the program wrote on purpose is not blamed: the op that turns it into NaN is. In the stepper, `why`
    alone looks at the current node's outputs.
    """
    if tensor:
        run, subject = tensor.run, f"{tensor.tensor.name}{tensor.brackets}"
        if tensor.index is not None:
            tensor.value()  # raises if the slice does not fit the tensor
        explained = Explained(explain_tensor(run, tensor.tensor, tensor.index), run, subject)
    else:
        run, explained = debugger.run, explain_shown_run(debugger)
    lines = finding_lines(explained.finding, run, screen, explained.subject, debugger)
    return Output(lines, explained.finding.to_json(), subject=explained)


def explain_shown_run(debugger: Debugger) -> Explained:
    run, finding = debugger.run, debugger.finding()
    if not (run.results or run.executions or run.error or finding.is_fault or finding.unseen):
        raise Unsupported(f"Nothing of {run_name(run)} has been watched yet. (run first)")
    subject = "the results" if run.finished else "this node's outputs" if run.executions else "the feeds"
    return Explained(finding, run, subject)


def finding_lines(
    finding: Finding, run: Run, screen: Screen, subject: str = "the results", debugger: Debugger | None = None
) -> list[RichLine]:
    """The most important lines come first, so that a reader with little room may cut the rest.

    With a debugger, each origin is followed by links to the commands that would help next.
    """
    if isinstance(finding, SpikeFinding):
        return spike_lines(finding, run, screen)
    lines = [line for warning in finding.warnings for line in wrapped(warning, screen, style=Style.WARNING)]
    lines += verdict_lines(finding, run, subject)
    if len(finding.origins) > 1:
        heading = Span(f"{len(finding.origins)} independent origins:", Style.ERROR)
        lines += pack_lines([heading, *map(_origin_link, finding.origins)], screen)
    notes = [line for note in finding.notes for line in wrapped(note, screen, style=Style.WARNING)]
    closing = [*harmless_lines(finding.harmless, run, screen), *notes]
    if finding.ignored:
        closing += pack_lines([dim("Ignored:"), *map(_origin_link, finding.ignored)], screen)
    for count, origin in enumerate(finding.origins):
        lines += [RichLine()] if count else []
        lines += _origin(origin, run, screen)
        lines += pack_lines(_actions(origin, run, debugger), screen, 2) if debugger else []
        if not count:
            lines += closing
    return lines if finding.origins else lines + closing


def verdict_lines(finding: Finding, run: Run, subject: str) -> list[RichLine]:
    """What is known apart from any origin."""
    lines = []
    if finding.verdict is Verdict.HEALTHY:
        what = "No new fault" if finding.ignored else "No NaN or accidental Inf"
        lines.append(RichLine(Span(f"{what} in {subject}.", Style.GOOD), Span(not_seen(finding), Style.WARNING)))
    elif finding.verdict is Verdict.UNCHECKED:
        lines.append(RichLine(Span(f"Unchecked.{not_seen(finding)}", Style.WARNING)))
    elif finding.unseen:
        lines.append(RichLine(Span(not_seen(finding).strip(), Style.WARNING)))
    if finding.verdict is Verdict.ERROR and not finding.origins:
        lines.append(
            RichLine(
                Span(
                    f"{run_name(run).capitalize()} raised an exception outside the nodes that tfdbg watched.",
                    Style.ERROR,
                )
            )
        )
    for tensor in finding.untraced[:_MOST_HARMLESS]:
        kind = _kind_in(tensor)
        ending = f" of {run_name(run)}. tfdbg did not see the op that made it."
        lines.append(RichLine(Span(f"{kind} in ", Style.ERROR), tensor_link(tensor), ending))
    return lines


def not_seen(finding: Finding) -> str:
    """The sentence that names what a verdict does not cover, with a space before it. Empty if all was seen."""
    parts = list(dict.fromkeys(unseen.part for unseen in finding.unseen))
    more = f" and {len(parts) - _MOST_UNSEEN} more" if len(parts) > _MOST_UNSEEN else ""
    return f" Not seen: {', '.join(parts[:_MOST_UNSEEN])}{more}." if parts else ""


def symptom(finding: Finding) -> str:
    """A fault in a few words, for a title: "raised", or "NaN in loss"."""
    if isinstance(finding, SpikeFinding):
        return spike_symptom(finding)
    if finding.verdict is Verdict.ERROR:
        return "raised"
    result = finding.origins[0].path[-1].tensor if finding.origins else finding.untraced[0]
    if not result.is_nonfinite():
        return f"an overflow spoiled {result.name}"
    return f"{_kind_in(result)} in {result.name}"


def _kind_in(tensor: Tensor) -> NonFinite:
    return NonFinite.NAN if holds(tensor, NonFinite.NAN) else NonFinite.INF


def _origin_link(origin: Origin) -> Span:
    if origin.tensor and not origin.tensor.producer:
        return tensor_link(origin.tensor, _NAME_WIDTH, seen_in=origin.execution)
    assert origin.execution
    return node_link(origin.execution.node, _NAME_WIDTH)


def _origin(origin: Origin, run: Run, screen: Screen) -> list[RichLine]:
    execution, tensor = origin.execution, origin.tensor
    operands = [("in", source) for source in execution.inputs[:_MOST_OPERANDS]] if execution else []
    if tensor:
        operands = [*operands, ("out", tensor)] if tensor.producer else [(tensor.role.value, tensor)]
    return [
        *_with_source([*headline(origin), whereabouts(execution, run) if execution else ""], execution, screen),
        *wrapped(origin.cause.text, screen, 2, Style.BOLD),
        *pack_lines(first_element(origin), screen, 2, gap=" "),
        *tensor_rows(operands, screen),
        *pack_lines([] if tensor else _sizes_given([source for _, source in operands]), screen, 2),
        *pack_lines(_path(origin.path), screen, 2, gap=" "),
        *wrapped(f"Try: {origin.cause.advice}", screen, 2),
    ]


def headline(origin: Origin) -> list[str | Span]:
    execution, tensor = origin.execution, origin.tensor
    if tensor and not tensor.producer:
        start = [
            Span(f"{origin.kind} came from the {tensor.role}", Style.ERROR),
            tensor_link(tensor, style=Style.BOLD, seen_in=execution),
        ]
        return [*start, "first read by", node_link(execution.node), f"({execution.node.op})"] if execution else [*start]
    assert execution
    node = node_link(execution.node, style=Style.BOLD)
    if tensor is None:
        events = {CauseCode.EXCEPTION: "An exception was raised at", CauseCode.NOT_REPRODUCED: "Look first at"}
        event = events.get(origin.cause.code, "The replay raised at")
        return [Span(event, Style.ERROR), node, f"({execution.node.op})"]
    if origin.cause.code is CauseCode.FOREIGN_KERNEL:
        return [Span(f"{origin.kind} was written inside", Style.ERROR), node]
    if arrival_of(execution.node):
        return [Span(f"{origin.kind} arrived in", Style.ERROR), tensor_link(tensor, style=Style.BOLD), "from", node]
    event = f"{origin.kind} was born at" if origin.kind else "An integer wrapped round at"
    return [Span(event, Style.ERROR), node, f"({execution.node.op}, {tensor.dtype})"]


def whereabouts(execution: Execution, run: Run) -> str:
    node = execution.node
    facts = [
        "" if node.phase is Phase.FORWARD else f"the {node.phase} {'pass' if node.phase is Phase.BACKWARD else 'step'}",
        iteration_label(execution.iteration),
        run_name_of(execution, run) if execution.run_number != 1 or run.number != 1 or run.step else "",
        "" if execution.rank is None else f"rank {execution.rank}",
    ]
    return "in " + ", ".join(filter(None, facts)) if any(facts) else ""


def _with_source(parts: Sequence[str | Span], execution: Execution | None, screen: Screen) -> list[RichLine]:
    *lines, last = pack_lines(parts, screen, gap=" ")
    frame = execution.node.location() if execution else None
    return lines + pack_lines([last, source_link(frame) if frame else ""], screen)


def first_element(origin: Origin) -> list[str | Span]:
    tensor, index = origin.tensor, origin.index
    if tensor is None or index is None:
        return []
    count = count_of(tensor, origin.kind) if origin.kind else None
    stats, value = tensor.statistics(), tensor.value_or_none()
    parts: list[str | Span] = []
    if count and stats and index:
        parts.append(f"{count:,} of {counted(stats.size, 'element')} {'is' if count == 1 else 'are'} {origin.kind};")
    equal = []
    operands = operands_at(tensor.producer, index) if tensor.producer else []
    if tensor.producer and any(operand is not None for operand in operands):
        shown = (
            number(operand, 4) if isinstance(operand, float) else "?" if operand is None else str(operand)
            for operand in operands
        )
        node = tensor.producer.node
        op = kernel_of(node) if node.phase is Phase.BACKWARD else node.op
        equal.append(f"{op}({', '.join(shown)})")
    if value is not None:
        equal.append(str(widened(np.asarray(value[index]))))
    if not index:
        return [" = ".join(equal)] if len(equal) > 1 else []
    where = format_index(index)
    first = link(where, f"pt {tensor_reference(tensor)} --at {where}")
    return [*parts, "the first is", first, *(f"= {text}" for text in equal)]


def _sizes_given(inputs: Sequence[Tensor]) -> list[str]:
    """Print each short integer input in full. It is a shape, axes or indices, and is often why the op raised."""
    short = [source for source in inputs if "int" in source.dtype and len(source.shape) == 1 and source.shape[0] <= 8]
    values = ((source.name, source.value_or_none()) for source in short)
    return [f"{name} = {format_index(value.tolist())}" for name, value in values if value is not None]


def _path(path: Sequence[Hop]) -> list[str | Span | RichLine]:
    if len(path) < 2:
        return []
    made = [(hop.tensor.producer.node.name, hop) for hop in path[1:] if hop.tensor.producer]
    # A loop carries a value through the same nodes many times, so show each node once.
    hops = list({(name, hop.kind): hop for name, hop in made}.values())
    turn = next((hop for hop in hops if hop.kind is not path[0].kind), None)
    result = path[-1].tensor
    if hops and hops[-1] is not turn and result.producer and result.producer.node.name == result.name:
        hops.pop()  # the result has its node's name, which would be shown twice
    parts: list[str | Span | RichLine] = [dim("then")]
    skipped = 0
    for count, hop in enumerate(hops):
        assert hop.tensor.producer
        if _PATH_ENDS <= count < len(hops) - _PATH_ENDS + 1 and hop is not turn and len(hops) > 2 * _PATH_ENDS:
            skipped += 1
            continue
        parts += [dim(f"{skipped} more →")] if skipped else []
        remark = f" ({form_of(path[0])} becomes {form_of(hop)})" if hop is turn else ""
        parts.append(RichLine(node_link(hop.tensor.producer.node, _NAME_WIDTH), remark, dim(" →")))
        skipped = 0
    return [*parts, tensor_link(result, _NAME_WIDTH, Style.BOLD)]


def form_of(hop: Hop) -> str:
    return hop.kind or ("a finite number" if is_inexact(hop.tensor.dtype) else "an integer")


def harmless_lines(found: Sequence[Harmless], run: Run, screen: Screen) -> list[RichLine]:
    lines = []
    for in_replay, heading in enumerate([Span("Harmless:", Style.GOOD), Span("Only in the replay:", Style.WARNING)]):
        # If the replay disagrees with the real run, its accidental NaN or Inf may not have been in the real run.
        group = [harmless for harmless in found if bool(run.disagreement and not harmless.deliberate) == in_replay]
        # Each layer of a model may make the same mask, so one stands for all that one line makes.
        firsts: dict[object, Harmless] = {}
        for harmless in group:
            maker = harmless.tensor.producer if harmless.deliberate else None
            firsts.setdefault((maker and maker.node.location()) or harmless.tensor, harmless)
        parts = [_harmless_part(harmless, bool(in_replay)) for harmless in list(firsts.values())[:_MOST_HARMLESS]]
        more = link(f"and {len(group) - len(parts)} more", "lt -f has_inf_or_nan") if len(group) > len(parts) else ""
        lines += pack_lines([heading, *parts, more], screen) if group else []
    return lines


def _harmless_part(harmless: Harmless, in_replay: bool) -> RichLine:
    tensor = harmless.tensor
    place = node_link(tensor.producer.node, _NAME_WIDTH) if tensor.producer else tensor_link(tensor, _NAME_WIDTH)
    stats = tensor.statistics()
    what = "NaN" if holds(tensor, NonFinite.NAN) else "-inf" if stats and not stats.posinf else "Inf"
    if harmless.deliberate:
        remark = "on purpose"
    elif in_replay:
        remark = "the real run may not have had it"
    else:
        remark = "reaches no result"
    return RichLine(f"{what} {'at' if tensor.producer else 'in'} ", place, dim(f" ({remark})"))


def _actions(origin: Origin, run: Run, debugger: Debugger) -> list[Span]:
    execution, capabilities = origin.execution, run.runtime.capabilities
    # The commands work on the model's own nodes, not on kernels of the optimised graph.
    if execution is None or fused_nodes(execution.node) is not None:
        return []
    name, here = quote(execution.node.name), execution.run_number == run.number and execution.rank == run.rank
    actions = []
    if debugger.live_run is run and here and Capability.REVERSE in capabilities:
        actions.append(link("[step here]", f"invoke_stepper {name} -p {execution.position + 1}"))
    if origin.cause.code in _OVERFLOWS and origin.tensor and origin.tensor.dtype == "float16":
        actions.append(link("[precision]", "precision float16"))
    grown = [source for source in execution.inputs if source.producer and is_inexact(source.dtype)]
    if here and grown and len(debugger.runs) > 1:
        actions.append(link("[history]", f"history {quote(grown[0].name)}"))
    if here and execution.node.frames():
        actions.append(link("[backtrace]", f"backtrace {name}"))
    if run.runtime.export and not compiler_of(execution.node):
        actions.append(link("[repro]", "repro tfdbg-repro"))
    return actions


COMMANDS = [why]

"""Says what a narrower dtype would do to this run, and which nodes to keep in float32."""

import json
from collections import Counter
from pathlib import Path
from typing import Literal

from tfdbg_cli.analysis.precision.risks import SAFE_HEADROOM, Assessment, Hazard, Risk, assess
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.explain.diff_screen import percent
from tfdbg_cli.handlers.render.formatting import node_link, notices, number, tensor_link
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.render.tensor_columns import name_column
from tfdbg_cli.shell.declare import command
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run

_HALVES = ("float16", "bfloat16")
_MOST_KEPT_SHOWN = 6
_MOST_SAFE = 5
_MOST_WITHOUT_SCROLLING = 20
_STYLES = {Hazard.OVERFLOW: Style.ERROR, Hazard.MASK: Style.DIM, None: Style.GOOD}
_SUMMARIES = {
    Hazard.OVERFLOW: "would overflow",
    Hazard.TIGHT: f"would have less than {SAFE_HEADROOM}x of headroom",
    Hazard.FLUSH: "would flush to zero",
    Hazard.LOSS: "would lose more than rounding",
    Hazard.MASK: "would have a mask clipped",
}


@command(family="Explain")
def precision(
    debugger: Debugger,
    screen: Screen,
    dtype: Literal["float16", "bfloat16", "int8"] = "float16",
    file: Path | None = None,
) -> Output:
    """List the tensors of a float32 run that would overflow, flush to zero or lose most in a narrower dtype.

    FILE, which must be new, gets a JSON list of the nodes to keep in float32, as `tfdbg precision --keep` takes.
    Headroom is how many times larger a tensor could be. For int8, which has one scale for each tensor, it is how many
    steps a typical element spans.
    """
    run = debugger.run
    if not run.executions:
        raise Unsupported(f"Nothing of run #{run.number} has been watched yet. (run first)")
    found = assess(run, dtype)
    names = _converter_names(found, run)
    lines = [*_widening(found, run, screen), *_summary(found, run, screen)]
    if file:
        _write(names, file)
        lines += wrapped(f"Wrote the {counted(len(found.keep), 'node')} to keep in float32 to {file}.", screen)
        lines += wrapped(_usage(dtype), screen, 2, Style.DIM)
    elif names:
        others = f"and {len(found.keep) - _MOST_KEPT_SHOWN:,} more" if len(found.keep) > _MOST_KEPT_SHOWN else ""
        nodes = [node_link(node, 40) for node in found.keep[:_MOST_KEPT_SHOWN]]
        write = link(f"[precision {dtype} keep.json]", f"precision {dtype} keep.json")
        lines += pack_lines(["Keep in float32:", *nodes, others, write], screen)
    is_narrow = sum(tensor.dtype in _HALVES for tensor in run.tensors) > len(found.safe)
    rows = found.risks or ([] if is_narrow else found.safe[:_MOST_SAFE])
    shown = rows if screen.scrolls else rows[:_MOST_WITHOUT_SCROLLING]
    more = (
        [RichLine(dim(f"and {len(rows) - len(shown):,} more; --json gives them all"))] if len(shown) < len(rows) else []
    )
    data = {
        "dtype": dtype,
        "tensors": [_risk_json(risk) for risk in rows],
        "keep": names,
        "widened": [tensor.name for tensor in found.overflowed if found.survives],
    }
    return Output(chain_lines(lines, table(shown, _columns(dtype), screen) if shown else [], more), data)


def _widening(found: Assessment, run: Run, screen: Screen) -> list[RichLine]:
    lines = []
    if found.overflowed:
        text = "These overflowed float16 in this run:"
        if found.survives:
            text = "This run may survive only because float16 was widened. Stored in float16, these overflow:"
        lines += wrapped(text, screen, style=Style.WARNING if found.survives else Style.ERROR)
        lines += pack_lines([tensor_link(tensor) for tensor in found.overflowed[:_MOST_KEPT_SHOWN]], screen, 2)
    return lines + notices(run, screen)


def _summary(found: Assessment, run: Run, screen: Screen) -> list[RichLine]:
    total, counts = len(found.risks) + len(found.safe), Counter(risk.hazard for risk in found.risks)
    narrow = sum(tensor.dtype in _HALVES for tensor in run.tensors)
    if not total or (narrow > total and not found.risks):
        state = "is mostly in half precision already" if narrow else "has no float32 tensor"
        advice = (
            f"To list the nodes to keep in float32, run the float32 version and type precision {found.dtype} there."
        )
        return wrapped(f"This run {state}. {advice}", screen)
    parts = [f"{counts[hazard]:,} {text}" for hazard, text in _SUMMARIES.items() if counts[hazard]]
    text = f"In {found.dtype}, of {counted(total, 'tensor')}, {', '.join(parts)}."
    if not parts:
        text = f"All {counted(total, 'float32 tensor')} of this run would fit {found.dtype}. These come nearest:"
    lines = wrapped(text, screen, style=Style.BOLD if parts else Style.GOOD)
    if narrow:
        lines += wrapped(f"Not judged, being narrow already: {counted(narrow, 'tensor')}.", screen, style=Style.DIM)
    if found.unseen:
        lines += wrapped(
            f"Judged from statistics alone: {counted(found.unseen, 'tensor')}.", screen, style=Style.WARNING
        )
    if counts[Hazard.OVERFLOW] and found.dtype == "float16":
        warning = "A CPU runtime that widens float16 to float32 can hide these overflows; a GPU will not."
        lines += wrapped(warning, screen, style=Style.DIM)
    return lines


def _columns(dtype: str) -> list[Column[Risk]]:
    def hazard(risk: Risk) -> Span:
        text = "sensitive" if risk.amplified else risk.hazard or "fits"
        return Span(text, _STYLES.get(risk.hazard, Style.WARNING))

    return [
        name_column(lambda risk: risk.tensor, "tensor"),
        Column(
            "op",
            lambda risk: risk.tensor.producer.node.op if risk.tensor.producer else risk.tensor.role.value,
            optional=True,
        ),
        Column("risk", hazard),
        Column("largest", lambda risk: number(risk.largest), right=True),
        Column("headroom", lambda risk: number(risk.headroom, 2) + (" steps" if dtype == "int8" else "x"), right=True),
        Column("error", lambda risk: "" if risk.error is None else percent(risk.error), right=True),
        Column(
            "zeroed",
            lambda risk: percent(risk.flushed) if (risk.flushed or 0) >= 1e-4 else "",
            right=True,
            optional=True,
        ),
    ]


def _risk_json(risk: Risk) -> dict[str, object]:
    maker = risk.tensor.producer
    return {
        "name": risk.tensor.name,
        "node": maker and maker.node.name,
        "op": maker and maker.node.op,
        "risk": risk.hazard and risk.hazard.name.lower(),
        "largest": risk.largest,
        "headroom": risk.headroom,
        "error": risk.error,
        "zeroed": risk.flushed,
    }


def _converter_names(found: Assessment, run: Run) -> list[str]:
    """Node names as a converter knows them. In a loop or branch they lack our prefix, and may start with /."""
    holders = sorted((f"{node.name}/" for node in run.graph.nodes if node.kind is OpKind.CONTROL), key=len)
    names = []
    for node in found.keep:
        holder = next((prefix for prefix in reversed(holders) if node.name.startswith(prefix)), None)
        inner = node.name.removeprefix(holder).partition("/")[2] if holder else ""
        names += [inner, f"/{inner}"] if inner else [node.name]
    return list(dict.fromkeys(names))


def _write(names: list[str], path: Path) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(names, indent=1) + "\n")
    except OSError as error:
        raise BadArguments(f"Cannot write {path}: {error.strerror}. Give a new file.") from None


def _usage(dtype: str) -> str:
    if dtype == "bfloat16":
        return "It is a JSON list of node names."
    return f"To convert an ONNX model: tfdbg precision {dtype} MODEL --feed INPUTS --keep FILE --max-error E -o OUT"


COMMANDS = [precision]

"""A profile as the list of kernels that really ran."""

from collections import Counter
from collections.abc import Sequence

from tfdbg_cli.analysis.profile.costs import Metric
from tfdbg_cli.analysis.profile.report import Report
from tfdbg_cli.analysis.profile.views import ROOT
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.profile.text import duration, share_bar, summary, view_links
from tfdbg_cli.handlers.render.formatting import node_link
from tfdbg_cli.handlers.render.layout import dim, spaced, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.ops.kinds import OpKind

_HEAVY_KINDS = (OpKind.MATMUL, OpKind.CONVOLUTION, OpKind.ATTENTION)  # such a node stands for its kernel's others


def kernel_lines(report: Report, screen: Screen) -> Sequence[RichLine]:
    costs = report.tree.costs
    run, micros = costs.runs[-1], costs.figures[:, Metric.MICROS]
    kernels, whole = costs.timings, float(micros.sum())
    by_name = {node.name: node for node in run.nodes()}

    def nodes(index: int, width: int | None = None) -> RichLine:
        found = [by_name[name] for name in kernels[index].nodes if name in by_name]
        if width is None or not found:
            return spaced(*map(node_link, found)) if found else RichLine(dim("the runtime's own"))
        more = f" +{len(found) - 1}" if len(found) > 1 else ""
        main = next((node for node in found if node.kind in _HEAVY_KINDS), found[0])
        return RichLine(node_link(main, width - len(more)), dim(more))

    columns: list[Column[int]] = [
        Column("op", lambda index: kernels[index].op, min_width=22),
        Column("dtype", lambda index: kernels[index].dtype),
        Column("median" if len(costs.runs) > 1 else "time", lambda index: duration(micros[index]), right=True),
        Column("share", lambda index: share_bar(micros[index], whole)),
        Column("nodes", nodes, min_width=32, narrow=nodes),
        Column("kernel", lambda index: dim(kernels[index].kernel), optional=True),
    ]
    fused = [kernel for kernel in kernels if len(kernel.nodes) > 1]
    text = f"{counted(len(kernels), 'kernel')} ran. "
    if fused:
        count = len({name for kernel in fused for name in kernel.nodes})
        text += f"{counted(count, 'node')} were fused into {len(fused):,} of them. "
    times: Counter[str] = Counter()
    for kernel, time in zip(kernels, micros.tolist(), strict=True):
        times[kernel.dtype or "unknown"] += time
    if whole:
        shares = (f"{dtype} {time / whole:.0%}" for dtype, time in times.most_common() if time >= whole / 200)
        text += f"Time by dtype: {', '.join(shares)}."
    head = [*summary(costs, screen), *wrapped(text, screen), *view_links(run, "kernel", screen)]
    shown = [index for row in report.children(ROOT) for index in report.members(row)]
    return chain_lines(head, table(shown, columns, screen))

"""The commands backtrace and pdb, which look at the program's Python stack."""

import sys
from contextlib import suppress

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import NodeName
from tfdbg_cli.handlers.render.formatting import node_link
from tfdbg_cli.handlers.render.layout import pack_lines
from tfdbg_cli.handlers.source.source_print import node_in_question
from tfdbg_cli.handlers.source.stack_page import frame_lines, frames_data, scope_entries, stack_lines
from tfdbg_cli.shell.declare import command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.trace.raw_stack import capture_stack, user_frames
from tfdbg_cli.trace.run import Capability


@command(aliases=["bt"], family="Source")
def backtrace(debugger: Debugger, screen: Screen, node: NodeName | None = None) -> Output:
    """Show the Python stack that made a node, outermost call first, and where each of its scopes was entered.

    Without NODE, it is the node that has just run in the stepper, or else the one where the run went wrong. If there
    is none, it shows where the program is waiting.
    """
    run = debugger.run
    node = node or node_in_question(debugger)
    # Commands run on the program's own thread, so the program's frames are among our callers.
    waiting = next(user_frames(), None) if debugger.live_run is run and not (node and node.frames()) else None
    if not node and not waiting:
        raise Unsupported(f"Run #{run.number} is not stopped at a node. Name one: backtrace NODE.")
    lines, frames = [], node.frames() if node else ()
    if node:
        name = node_link(node, screen.width - 14 if screen.scrolls else None)
        lines += pack_lines([RichLine(Span("Backtrace of ", Style.TITLE), name), Span(node.op, Style.KEYWORD)], screen)
        lines += stack_lines(run, node, screen)
        if waiting:
            lines.append(RichLine())
    if waiting:
        frames = capture_stack(waiting).frames()
        lines += [RichLine(Span("The program is waiting at", Style.TITLE)), *frame_lines(run, frames, screen)]
    entries = scope_entries(node) if node else ()
    scopes = [{"name": name, "file": frame and frame.file, "line": frame and frame.line} for name, frame in entries]
    return Output(lines, {"node": node and node.name, "frames": frames_data(run, frames), "scopes": scopes})


@command(family="Source", needs=Capability.LIVE)
def pdb(debugger: Debugger, shell: Shell) -> Output:
    """Open Python's debugger in the program's innermost frame, to read its variables or move up its stack.

    continue or quit comes back here, with the program still stopped.
    """
    from pdb import Pdb, Restart  # imported late, since it loads readline and much else

    frame = next(user_frames(), None)
    if frame is None:
        raise Unsupported("No Python code of yours is running: the model was opened directly, or the script has ended.")
    tracer = sys.gettrace()
    with shell.terminal_released(), suppress(Restart):
        python_debugger = Pdb(nosigint=True)
        python_debugger.reset()
        try:
            python_debugger.interaction(frame, None)
        finally:
            sys.settrace(tracer)  # pdb clears the trace function when it exits
    return Output([RichLine("Back from pdb; the program has not moved.")])


COMMANDS = [backtrace, pdb]

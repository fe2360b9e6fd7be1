"""Which nodes and tensors each source line made."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import is_user_file, program_frames


@dataclass
class SourceLine:
    nodes: list[Node] = field(default_factory=list)
    code: str | None = None  # the line's text, if the model or the recording stores it


class SourceMap:
    """An index from a file and a line number to the nodes made there. With `names`, only matching nodes are listed.

    A node belongs to every line on its stack, so a line with a call is credited with all that happened inside it.
    """

    def __init__(self, run: Run, names: re.Pattern[str] | None = None) -> None:
        self.files: dict[str, dict[int, SourceLine]] = {}
        self._outputs: dict[Node, list[Tensor]] = {}
        for node in run.nodes():
            chosen = not names or names.match(node.name)
            for frame in program_frames(node.frames()):
                lines = self.files.setdefault(frame.file, {})
                line = lines.get(frame.line) or lines.setdefault(frame.line, SourceLine(code=frame.code))
                if chosen and node not in line.nodes[-1:]:
                    line.nodes.append(node)
        for execution in run.executions:
            self._outputs.setdefault(execution.node, []).extend(tensor for tensor in execution.outputs if tensor.listed)

    def tensors(self, nodes: Iterable[Node]) -> list[Tensor]:
        return [tensor for node in nodes for tensor in self._outputs.get(node, ())]

    def find_file(self, text: str, others: Sequence[str] = ()) -> str:
        """Find a file by its path, or the end of its path. The user's file wins over a library's of the same name."""
        known = list(dict.fromkeys([*self.files, *others]))
        if text in known:
            return text
        path = Path(text).expanduser().absolute()
        parts = PurePath(text).parts
        found = [file for file in known if Path(file) == path] or [
            file for file in known if PurePath(file.replace("\\", "/")).parts[-len(parts) :] == parts
        ]
        found = [file for file in found if is_user_file(file)] or found
        if len(found) > 1:
            raise BadArguments(f'"{text}" could be {" or ".join(found[:3])}. Give more of its path.')
        if not found and not path.is_file():
            near = did_you_mean(text, (PurePath(file).name for file in known))
            raise BadArguments(f'No source file "{text}".{near} (list_source shows those that made nodes)')
        return found[0] if found else str(path)

"""A real pseudo-terminal with an emulated screen, to drive tfdbg as a person does.

with Terminal(["tfdbg", "model.onnx"]) as terminal:
    terminal.click("run")
    terminal.wait_for("logits")
    terminal.enter("exit")
    assert terminal.wait_for_exit() == 0
"""

import os
import signal
import sys
import tempfile
import termios
import time
from pathlib import Path

import pexpect
import pyte

ROOT = Path(__file__).parent.parent
KEYS = {
    "enter": "\r",
    "tab": "\t",
    "shift tab": "\x1b[Z",
    "esc": "\x1b",
    "backspace": "\x7f",
    "up": "\x1b[A",
    "down": "\x1b[B",
    "right": "\x1b[C",
    "left": "\x1b[D",
    "home": "\x1b[H",
    "end": "\x1b[F",
    "page up": "\x1b[5~",
    "page down": "\x1b[6~",
}


def default_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell ignores it in background jobs, and children inherit that


class Screen(pyte.Screen):
    """pyte's screen, with the alternate screen that it lacks."""

    on_alternate = False
    reports_mouse = False

    def set_mode(self, *modes, **kwargs):
        self.reports_mouse |= 1000 in modes
        if 1049 in modes and not self.on_alternate:
            self._normal = {row: dict(cells) for row, cells in self.buffer.items()}, self.cursor.x, self.cursor.y
            self.on_alternate = True
            self.erase_in_display(2)
        super().set_mode(*modes, **kwargs)

    def reset_mode(self, *modes, **kwargs):
        self.reports_mouse &= 1000 not in modes
        if 1049 in modes and self.on_alternate:
            rows, self.cursor.x, self.cursor.y = self._normal
            self.on_alternate = False
            self.buffer.clear()
            for row, cells in rows.items():
                self.buffer[row].update(cells)
        super().reset_mode(*modes, **kwargs)


class Terminal:
    """Runs a command, with settings and history of its own. "tfdbg" and "python" mean this interpreter's."""

    def __init__(self, command, columns=80, rows=24, env=None, cwd=None, timeout=90):
        program, *arguments = map(str, command)
        if program in ("tfdbg", "python"):
            arguments = ["-m", "tfdbg_cli", *arguments] if program == "tfdbg" else arguments
            program = sys.executable
        self._home = tempfile.TemporaryDirectory()
        self.home = Path(self._home.name)
        inherited = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLORTERM")}
        own = {"XDG_CONFIG_HOME": self._home.name, "XDG_STATE_HOME": self._home.name, "PYTHONPATH": str(ROOT)}
        environment = inherited | own | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | (env or {})
        self.child = pexpect.spawn(
            program, arguments, env=environment, cwd=cwd, dimensions=(rows, columns), preexec_fn=default_ctrl_c
        )
        self.child.delaybeforesend = None
        self.screen = Screen(columns, rows)
        self.screen.write_process_input = self.child.send
        self.transcript = b""
        self._stream = pyte.ByteStream(self.screen)
        self._timeout = timeout
        self._ended = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.child.close(force=True)
        self._home.cleanup()

    @property
    def rows(self):
        cells = self.screen.buffer
        return ["".join(cells[y][x].data for x in range(self.screen.columns)) for y in range(self.screen.lines)]

    @property
    def text(self):
        return "\n".join(row.rstrip() for row in self.rows)

    @property
    def is_restored(self):
        """Whether the terminal is as a shell would want it."""
        local_modes = termios.tcgetattr(self.child.child_fd)[3]
        cooked = local_modes & termios.ECHO and local_modes & termios.ICANON
        return bool(cooked) and not (self.screen.on_alternate or self.screen.reports_mouse or self.screen.cursor.hidden)

    def type(self, text):
        self.child.send(text)

    def press(self, *keys):
        """Keys by name, such as "page down" or "ctrl c"."""
        for key in keys:
            self.type(chr(ord(key[-1]) & 31) if key.startswith("ctrl ") else KEYS[key])

    def enter(self, line):
        """Type a line at the prompt, once there is one."""
        self.wait_for_prompt()
        self.type(line + "\r")

    def find(self, text, row=None):
        """The column and row of the first cell of some text, once it is on screen."""
        numbers = range(self.screen.lines) if row is None else [row]
        self.wait_until(lambda: any(text in self.rows[y] for y in numbers), repr(text))
        y = next(y for y in numbers if text in self.rows[y])
        cells = [self.screen.buffer[y][x].data for x in range(self.screen.columns)]
        return next(x for x in range(len(cells)) if cells[x] and "".join(cells[x:]).startswith(text)), y

    def cell(self, text, row=None):
        """The colours and weight of the first cell of some text."""
        x, y = self.find(text, row)
        return self.screen.buffer[y][x]

    def click(self, text, row=None):
        """Click the first place where some text shows. The menu is row 1."""
        self.wait_for_prompt()
        self.click_at(*self.find(text, row))

    def click_at(self, column, row, button=0):
        """Buttons 64 and 65 are the wheel."""
        self.wait_until(lambda: self.screen.reports_mouse, "the mouse to be taken")
        place = f"\x1b[<{button};{column + 1};{row + 1}"
        self.type(place + "M" + (place + "m" if button < 64 else ""))

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        self.child.setwinsize(rows, columns)

    def hang_up(self):
        self.child.ptyproc.fileobj.close()

    def wait_for(self, text):
        self.wait_until(lambda: text in self.text, repr(text))

    def wait_for_prompt(self):
        cursor = self.screen.cursor
        self.wait_until(
            lambda: not cursor.hidden and self.rows[cursor.y].startswith("tfdbg> ") and cursor.x == 7, "a prompt"
        )

    def wait_until(self, condition, what="a condition"):
        deadline = time.monotonic() + self._timeout
        while self._read(0) and time.monotonic() < deadline:
            pass
        while not condition():
            if self._ended or time.monotonic() > deadline:
                raise AssertionError(f"Waited in vain for {what}. The screen:\n{self.text}")
            self._read(0.1)

    def wait_for_exit(self):
        """The exit status, or minus the signal that ended the program."""
        self.wait_until(lambda: self._ended, "the program to end")
        self.child.wait()
        return self.child.exitstatus if self.child.signalstatus is None else -self.child.signalstatus

    def _read(self, wait):
        try:
            data = self.child.read_nonblocking(1 << 16, wait)
        except pexpect.TIMEOUT:
            return False
        except pexpect.EOF:
            self._ended = True
            return False
        self.transcript += data
        self._stream.feed(data)
        return True

import sys
import threading
import traceback

import pytest

from tfdbg_cli.core.scopes import scope, thread_scopes
from tfdbg_cli.core.traceable import TraceableObject, TraceableStack
from tfdbg_cli.trace.raw_stack import capture_stack


def this_line():
    return sys._getframe(1).f_lineno


def test_offset_chooses_the_frame():
    traceable = TraceableObject("x")

    def credit(offset):
        return traceable.set_filename_and_line_from_caller(offset), this_line()

    assert credit(0) == (TraceableObject.SUCCESS, traceable.lineno)
    assert (credit(1)[0], traceable.filename, traceable.lineno) == (TraceableObject.SUCCESS, __file__, this_line())


def test_offset_past_the_outermost_frame_uses_it():
    traceable, outermost = TraceableObject("x"), traceback.extract_stack()[0]
    assert traceable.set_filename_and_line_from_caller(10_000) == TraceableObject.HEURISTIC_USED
    assert (traceable.filename, traceable.lineno) == (outermost.filename, outermost.lineno)


def test_failure_changes_nothing_and_metadata_is_copied_without_the_object():
    traceable = TraceableObject("x", "a.py", 3)
    assert traceable.set_filename_and_line_from_caller(-1) == TraceableObject.FAILURE
    copy = traceable.copy_metadata()
    assert (copy.obj, copy.filename, copy.lineno) == (None, "a.py", 3)


def test_stack_lists_the_newest_first_and_copies_change_apart():
    stack = TraceableStack([TraceableObject("old")])
    line = stack.push_obj("new") or this_line()
    copy = stack.copy()
    assert [(each.obj, each.lineno) for each in stack.peek_traceable_objs()] == [("new", line), ("old", None)]
    assert (stack.pop_obj(), stack.peek_top_obj(), len(stack)) == ("new", "old", 1)
    assert list(copy.peek_objs()) == ["new", "old"]


def test_scopes_nest_by_thread_and_close_on_an_exception():
    seen = []
    with pytest.raises(KeyError), scope("outer"), scope("inner"):
        assert thread_scopes.prefix == "outer/inner/"
        assert thread_scopes.entries[0].lineno == this_line() - 2
        thread = threading.Thread(target=lambda: seen.append(thread_scopes.prefix))
        thread.start()
        thread.join()
        raise KeyError
    assert (seen, thread_scopes.prefix, len(thread_scopes.stack)) == ([""], "", 0)


def test_raw_stack_resolves_as_traceback_does():
    raw, expected = capture_stack(), traceback.extract_stack()
    assert [(frame.file, frame.line) for frame in raw.frames()] == [(each.filename, each.lineno) for each in expected]

import inspect

from tfdbg_cli.core.scopes import scope, thread_scopes


def test_scope_starts_at_the_users_line_as_a_block_and_as_a_decorator():
    @scope("inner")
    def entries():
        return [(entry.obj, entry.filename, entry.lineno) for entry in thread_scopes.entries]

    line = inspect.currentframe().f_lineno
    with scope("outer"):
        found = entries()
    assert found == [("outer", __file__, line + 1), ("inner", __file__, line + 2)]

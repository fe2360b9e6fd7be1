from tests.shell.conftest import shell

__all__ = ["shell"]

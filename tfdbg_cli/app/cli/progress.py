"""A progress bar for the forms of the command line that open no prompt."""

from collections.abc import Iterator
from contextlib import contextmanager

from tfdbg_cli.core.progress import progress_to
from tfdbg_cli.ui.batch import Batch


@contextmanager
def progress_on_stderr() -> Iterator[None]:
    """Draw what `report_progress` is told in the block, if standard error is a terminal. Print only after it."""
    frontend = Batch([], None)
    try:
        with progress_to(frontend.progress):
            yield
    finally:
        frontend.close()

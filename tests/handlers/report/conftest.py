from tests.app.conftest import forked  # noqa: F401

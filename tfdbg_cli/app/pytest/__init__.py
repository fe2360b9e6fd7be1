"""`pytest --tfdbg`. Start with `plugin.py`, which pytest loads. `session.py` debugs each test."""

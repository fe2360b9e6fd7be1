"""`tfdbg precision` and `tfdbg_cli.precision`. Start with `conversion`; `arguments` reads what the user gives."""

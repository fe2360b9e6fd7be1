"""The state machine: run-start, stepping and run-end."""

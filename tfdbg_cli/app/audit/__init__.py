"""Audits a program while it runs. Start with `auditor.py`; the rules themselves are in `analysis/audit/`."""

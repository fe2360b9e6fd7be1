from tfdbg_cli.analysis.findings import Finding, Verdict

__all__ = ["Finding", "Verdict"]

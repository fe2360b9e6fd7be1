"""Passes the watcher the calls that a program makes outside any module. Start at `mode`; `patches` covers the rest."""

"""The command line, wrap() and the script launcher: the only place that joins the layers."""

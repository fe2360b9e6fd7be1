"""The one model of a run that every runtime fills and every command reads."""

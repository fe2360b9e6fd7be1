"""The commands: arguments in, rich text and data out."""

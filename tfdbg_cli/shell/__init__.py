"""Commands, parsing, completion, history and rich text, free of any screen toolkit."""

"""From files to rows of tokens, and from rows to the micro-batches of each step."""

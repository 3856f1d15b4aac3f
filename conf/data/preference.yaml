# Set data.path. A sequence holds both sides of a pair, each with the prompt.
kind: preference

# Set data.path.
kind: prompts

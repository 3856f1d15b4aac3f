# Set data.path.
kind: tokens

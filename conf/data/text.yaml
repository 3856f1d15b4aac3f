# Set data.path.
kind: text

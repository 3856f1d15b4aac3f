# Set data.path.
kind: chat

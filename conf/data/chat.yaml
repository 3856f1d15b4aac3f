# Set data.path. Conversations are cut at seq_len, and few fit the default.
kind: chat
seq_len: 512

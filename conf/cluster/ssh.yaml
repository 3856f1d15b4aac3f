kind: ssh
max_restarts: 3

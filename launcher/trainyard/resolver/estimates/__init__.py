"""What a run will need: memory, traffic and time. Each is a pure function of a Workload."""

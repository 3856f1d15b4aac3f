# Metrics go to metrics.jsonl alone.
kind: none

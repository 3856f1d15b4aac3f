# Metrics go to metrics.jsonl alone.

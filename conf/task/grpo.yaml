# Use it with data=prompts, and set task.rewards.
kind: grpo

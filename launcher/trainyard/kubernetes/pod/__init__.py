"""What the pods of a job do."""

"""What the devices can do."""

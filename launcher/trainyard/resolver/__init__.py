"""Decides everything before anything starts: facts and a config become a Plan and findings."""

"""Starts, follows and stops a run or a sweep, wherever it runs."""

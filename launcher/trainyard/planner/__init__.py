"""Tries a job in other layouts and sizes, for `plan` and `verify`."""

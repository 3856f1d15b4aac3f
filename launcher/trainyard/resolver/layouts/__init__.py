"""Finds layouts that fit: the fastest, and those that need less memory."""

"""Turns a record into the text that its chat template gives, and finds what the model learns in that text."""

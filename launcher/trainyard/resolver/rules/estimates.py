"""Memory and disk space."""

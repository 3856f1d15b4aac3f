"""Turns the user's files into the token cache, in the launcher. Ranks never import it."""

"""The runs that lie under a folder: finding, comparing and cleaning them, and their pages."""

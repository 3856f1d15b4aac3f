"""The parts of an HTML page that loads nothing: its frame, tables and charts."""

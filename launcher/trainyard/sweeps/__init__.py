"""Many runs from one command: their points, their folder, who starts them, and their results."""

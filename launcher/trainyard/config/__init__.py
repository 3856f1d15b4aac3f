"""From the config tree and the command line to a validated, frozen Config."""

"""An adapter shows our step the memory of one ZeRO stage."""

"""One of each kind of Trainyard plugin, around a classifier of handwritten digits."""

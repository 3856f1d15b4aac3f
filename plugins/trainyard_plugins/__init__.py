"""Everything that needs torch: engines, models, data, optimizers and the loop."""

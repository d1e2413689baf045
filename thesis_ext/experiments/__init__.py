"""One driver for each experiment of the thesis."""

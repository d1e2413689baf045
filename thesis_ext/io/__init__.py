"""Reading and writing tables, data sets and model files."""

"""The only code that touches the compiled module: validation, workspaces and `torch.library` registration."""

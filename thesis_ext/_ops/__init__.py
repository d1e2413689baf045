"""The only code that calls the compiled kernels: validation, workspaces and `torch.library` registration."""

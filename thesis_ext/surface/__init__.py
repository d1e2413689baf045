"""Algorithm 2: `training.fit_surface` for any module, and `model.SurfaceModel` for arrays and tables."""

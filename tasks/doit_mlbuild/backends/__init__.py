"""Build backends, one for each build system, registered in `recipe.model.Build`."""

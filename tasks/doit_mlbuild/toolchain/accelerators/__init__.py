"""GPU toolkits, one module each, registered in `recipe.model.Build`."""

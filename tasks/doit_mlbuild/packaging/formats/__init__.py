"""Distribution package formats, one module each, registered in `recipe.model.PACKAGE_FORMATS`."""

"""Action descriptions, steps, stored results, the workspace and the package cache."""

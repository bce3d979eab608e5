"""Load YAML recipes into a typed model, with their settings and lockfiles."""

"""Unity builds, and the check that they compile to the same code as per-file builds."""

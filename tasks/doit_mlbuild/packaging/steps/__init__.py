"""The wheel, package, convert, SBOM and test steps."""

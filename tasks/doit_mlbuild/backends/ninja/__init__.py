"""Content-based invalidation for any backend that generates a build.ninja."""

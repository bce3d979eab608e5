"""CMake with Ninja."""

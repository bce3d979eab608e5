"""Install or locate compilers and tools, and define the build environment."""

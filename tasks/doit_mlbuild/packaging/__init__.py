"""Turn staged files into archives, wheels and distribution packages; test and install them."""

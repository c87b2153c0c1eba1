"""A user's images: finding and reading the files, processing them, and a model on the result."""

"""Models of integer ids, and models of several inputs."""

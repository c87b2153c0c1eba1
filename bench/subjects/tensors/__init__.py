"""Networks and functions on tensors: one array, integer ids, or several inputs."""

"""The tasks, methods and metrics that exist, their options, and how they are found."""

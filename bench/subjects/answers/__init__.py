"""A language model's answer, explained by the sources in its context."""

"""A user's model, from its file or object to a function of tensors."""

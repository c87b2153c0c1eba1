"""Using a method: explanations with their names, base values and targets."""

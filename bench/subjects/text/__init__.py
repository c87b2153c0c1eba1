"""Models of text: networks with a tokenizer, and estimators or functions of strings."""

"""Tables with typed columns, and the estimators that are fitted on them."""

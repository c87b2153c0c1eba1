"""What tests need to see behind the public names."""

import bench


def explained(explainer: bench.Explainer, rows, target=None):
    """All of one call: its case, its answer and its subject."""
    explainer(rows, target)
    engine = explainer._engine
    target = explainer._options.target if target is None else target
    return engine.explain(engine.subject.prepared(rows), target)

"""Which attribution method should I use, and what does it cost?"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# In a checkout, methods/, tasks/ and reports/ lie beside this package instead of inside it.
_here = Path(__file__).resolve().parent
if not (_here / "methods").is_dir():
    __path__.append(str(_here.parent))

if TYPE_CHECKING:
    from .api import load as load
    from .api import resume as resume
    from .api import run as run
    from .core.case import Case as Case
    from .core.case import Reference as Reference
    from .core.case import ShapleyPlan as ShapleyPlan
    from .core.case import Shown as Shown
    from .core.evaluation import Evaluation as Evaluation
    from .core.evaluation import Score as Score
    from .core.figures import Figure as Figure
    from .core.models import WithArguments as WithArguments
    from .core.problem import Attribution as Attribution
    from .core.problem import Problem as Problem
    from .core.seeding import generator as generator
    from .errors import Skip as Skip
    from .errors import UsageError as UsageError
    from .explaining.explainer import Explainer as Explainer
    from .explaining.explainer import explain as explain
    from .explaining.explanation import Explanation as Explanation
    from .ranking.results import Results as Results
    from .registry.decorators import method as method
    from .registry.decorators import metric as metric
    from .registry.decorators import task as task
    from .registry.options import Count as Count
    from .storage.cache import cached as cached

# Loaded on first use, so that `--help` does not wait for torch.
_PUBLIC = {
    "api": ("load", "resume", "run"),
    "storage.cache": ("cached",),
    "core.case": ("Case", "Reference", "ShapleyPlan", "Shown"),
    "core.models": ("WithArguments",),
    "errors": ("Skip", "UsageError"),
    "core.evaluation": ("Evaluation", "Score"),
    "explaining.explainer": ("Explainer", "explain"),
    "explaining.explanation": ("Explanation",),
    "core.figures": ("Figure",),
    "registry.options": ("Count",),
    "core.problem": ("Attribution", "Problem"),
    "registry.decorators": ("method", "metric", "task"),
    "ranking.results": ("Results",),
    "core.seeding": ("generator",),
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"bench.{_HOME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(_HOME)

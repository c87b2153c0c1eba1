"""What a run compares on each kind of data, and by which metrics, where the user names none."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Lineup:
    """Specs, as a task declares them.

    methods: the most wanted first. Each enters where the model allows, and it `suits`.
    metrics: the table's columns. extra_metrics: also recorded.
    """

    methods: str
    metrics: str
    extra_metrics: str


NUMBERS = Lineup(
    "treeshap,linearshap,deeplift-complete,shapley-surrogate,shapley-gp,perturbation,ig,deeplift",
    "faithfulness,top_reasons,shapley_error,local_accuracy",
    "deletion,insertion,sparseness",
)
TEXT = Lineup(
    "deeplift-complete,shapley-gp,gradient-x-input,perturbation,ig[steps=16],libragrad,"
    "attention-rollout,partitionshap",
    "faithfulness,second_removal,local_accuracy",
    "deletion[steps=8],insertion[steps=8],sparseness",
)
IMAGES = replace(
    TEXT,
    methods="deeplift-complete,gradcam,gradient-x-input,libragrad,attention-rollout,"
    "guided-backprop,ig[steps=16],perturbation,shapley-gp[budget=128],rise[budget=128]",
)
ANSWERS = Lineup(
    "attention-gates,attention,perturbation,contextcite,gradient-x-input,shapley-gp",
    "faithfulness,rank_correlation[subsets=12],top_k_drop",
    "sparseness",
)

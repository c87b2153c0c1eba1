"""The Shapley estimators against their peers. With -s, the tables print.

The adaptive fit and shapley-gradient were tuned on other models, of similar kinds.
"""

import functools
import statistics
import time

import numpy as np
import pytest
import torch
from sklearn import datasets, ensemble, svm
from torch import nn

import bench
from bench.core.calling import attribute
from bench.core.seeding import seeded
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.tasks.auction.setting import Sample, Setting
from bench.tasks.auction.tasks import bidder

ROWS = 6
pytestmark = pytest.mark.filterwarnings("ignore")


def run(spec, problem, seed=0):
    return attribute(resolve_one(METHODS, spec), problem, seed=seed).values.double()


def timed(work, *arguments):
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def error(found, truths):
    """Relative squared error. The errors of two independent estimates of the truth cancel in it."""
    one, other = truths
    return float(((found - one) * (found - other)).sum() / (one * other).sum())


def standard(table):
    return ((table - table.mean(0)) / table.std(0).clip(1e-9)).astype(np.float32)


def of_arrays(predict, rows):
    return bench.Problem(
        lambda x: torch.tensor(predict(x.numpy())), torch.tensor(rows[:ROWS]).double()
    )


def trained(model, table, labels, loss=nn.functional.binary_cross_entropy_with_logits):
    table, labels = torch.tensor(table), torch.tensor(labels).float()
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimiser.zero_grad()
        loss(model(table[ROWS:]), labels[ROWS:]).backward()
        optimiser.step()
    return model.requires_grad_(False)


def mlp(features, width, activation):
    layers = nn.Linear(features, width), activation(), nn.Linear(width, width), activation()
    return nn.Sequential(*layers, nn.Linear(width, 1), nn.Flatten(0))


class Attention(nn.Module):
    """One transformer layer, with a token for each column."""

    def __init__(self, columns):
        super().__init__()
        self.scales, self.places = (nn.Parameter(torch.randn(columns, 8)) for _ in range(2))
        self.layer = nn.TransformerEncoderLayer(8, 1, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, rows):
        return self.head(self.layer(rows[..., None] * self.scales + self.places).mean(1))[:, 0]


@functools.cache
def models():
    """By name: a problem, and the trees whose exact values SHAP gives, or None."""
    import lightgbm
    import xgboost

    digits, digit = datasets.load_digits(return_X_y=True)
    digits, odd = (digits / 16).astype(np.float32), digit % 2
    friedman, response = datasets.make_friedman1(1500, 25, noise=0.5, random_state=1)
    friedman = standard(friedman)
    clusters, cluster = datasets.make_classification(
        1500, 40, n_informative=12, n_redundant=6, n_clusters_per_class=3, random_state=7
    )
    clusters = standard(clusters)
    wine, grape = datasets.load_wine(return_X_y=True)
    wine = standard(wine)
    light = lightgbm.LGBMRegressor(n_jobs=1, verbose=-1).fit(friedman, response)
    forest = ensemble.RandomForestRegressor(20, max_depth=8, random_state=0).fit(digits, odd)
    boosted = xgboost.XGBRegressor(n_estimators=80, max_depth=5, n_jobs=1).fit(clusters, cluster)
    chance = xgboost.XGBClassifier(n_estimators=40, max_depth=4, n_jobs=1).fit(digits, odd)
    machine = svm.SVC().fit(wine, grape == 1)
    cancer, malignant = datasets.load_breast_cancer(return_X_y=True)
    cancer = standard(cancer)
    extra = ensemble.ExtraTreesRegressor(20, max_depth=6, random_state=0).fit(cancer, malignant)
    with seeded(0):
        smooth = trained(mlp(25, 32, nn.Tanh), friedman, standard(response), nn.functional.mse_loss)
        gelu = trained(mlp(40, 32, nn.GELU), clusters, cluster).append(nn.Sigmoid())
        layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 1)
        cnn = trained(
            nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers, nn.Flatten(0)), digits, odd
        )
        votes, voters = torch.randn(16), torch.randn(ROWS, 16)
        attention = trained(Attention(13), wine, grape == 0)
    auction = next(bidder(0, setting=Setting(dim=20), sample=Sample(rows=1000), reference_rows=100))
    return {
        "LightGBM, Friedman's function": (of_arrays(light.predict, friedman), light),
        "random forest, digits": (of_arrays(forest.predict, digits), forest),
        "extra trees, breast cancer": (of_arrays(extra.predict, cancer), extra),
        "XGBoost, clusters": (of_arrays(boosted.predict, clusters), boosted),
        "XGBoost's probability, digits": (
            of_arrays(lambda x: chance.predict_proba(x)[:, 1], digits),
            None,
        ),
        "RBF SVM, wine": (of_arrays(machine.decision_function, wine), None),
        "tanh MLP, Friedman's function": (bench.Problem(smooth, friedman[:ROWS]), None),
        "GELU MLP's probability, clusters": (bench.Problem(gelu, clusters[:ROWS]), None),
        "CNN, digits": (bench.Problem(cnn, digits[:ROWS]), None),
        "transformer, wine": (bench.Problem(attention, wine[:ROWS]), None),
        "bidder": (auction.problem.take(slice(ROWS)), None),
        "threshold on a sum": (bench.Problem(lambda x: (x @ votes > 1).float(), voters), None),
    }


def truths(problem, trees):
    if trees is None:
        return [run("shapley-gp[budget=65536]", problem, seed) for seed in (101, 102)]
    import shap

    explainer = shap.TreeExplainer(trees, problem.reference[0].numpy())
    return [torch.tensor(explainer.shap_values(problem.inputs.numpy(), check_additivity=False))] * 2


def by_shapiq(approximator, problem, budget):
    """Like ours, it is given only the features that differ from the baseline."""
    found = torch.zeros(problem.inputs.shape).double()
    for seed, row in enumerate(problem.inputs):
        plays = row != problem.baseline[0]

        def game(present, row=row, plays=plays):
            kept = torch.ones(len(present), len(row), dtype=torch.bool)
            kept[:, plays] = torch.from_numpy(present).bool()
            return problem.outputs(torch.where(kept, row, problem.baseline)).double().numpy()

        values = approximator(int(plays.sum()), random_state=seed).approximate(budget, game)
        found[seed, plays] = torch.tensor(values.get_n_order_values(1))
    return found


def quick_peers(shapiq, budget):
    def polyshap(players, **options):
        terms = max(players + 1, budget // 3)
        return shapiq.PolySHAP(players, max_order=3, max_terms=terms, pairing_trick=True, **options)

    msr = functools.partial(shapiq.RegressionMSR, index="SV")
    return shapiq.OddSHAP, msr, shapiq.LeverageSHAP, polyshap


def test_adaptive_against_shapiqs_quick_estimators(benchmark, ratio):
    shapiq = pytest.importorskip("shapiq", minversion="1.8").approximator
    gains, plain_gains, times = ({128: [], 512: [], 2048: []} for _ in range(3))
    print("\nadaptive, plain, OddSHAP, MSR, Leverage, PolySHAP; gain; ms a row, and OddSHAP's")
    for name, (problem, trees) in benchmark.pedantic(models, rounds=1).items():
        known = truths(problem, trees)
        run("shapley-gp[adaptive=true]", problem.take(slice(1)))
        for budget in gains:
            answers = [
                timed(run, f"shapley-gp[adaptive=true,budget={budget}]", problem),
                timed(run, f"shapley-gp[budget={budget}]", problem),
                *(timed(by_shapiq, peer, problem, budget) for peer in quick_peers(shapiq, budget)),
            ]
            # An error below float32's rounding of the truth counts as that.
            errors = [max(error(found, known), 1e-10) for found, _ in answers]
            ours, theirs = (1000 * answers[at][1] / ROWS for at in (0, 2))
            gains[budget].append(min(errors[2:]) / errors[0])
            plain_gains[budget].append(min(errors[2:]) / errors[1])
            times[budget].append(ours / theirs)
            shown = ", ".join(f"{each:.2g}" for each in errors)
            print(f"{name}, {budget}: {shown}; {gains[budget][-1]:.3g}; {ours:.0f}, {theirs:.0f}")
    for budget, each in gains.items():
        mean = statistics.geometric_mean
        is_small = budget == 128
        ratio(f"times less error at {budget}", mean(each), at_least=1 if is_small else 3)
        ratio(f"on the median model at {budget}", statistics.median(each))
        ratio(f"on the worst model at {budget}", min(each), at_least=None if is_small else 1)
        ratio(f"the plain method's at {budget}", mean(plain_gains[budget]))
        ratio(f"times OddSHAP's time at {budget}", mean(times[budget]), at_most=1)


def test_adaptive_against_shapleig_on_a_small_budget(benchmark, ratio):
    """It takes one to three minutes a row, so it gets two rows of models with up to 25 features."""
    pytest.importorskip("botorch")
    shapiq = pytest.importorskip("shapiq", minversion="1.8").approximator
    peer, gains, speeds = functools.partial(shapiq.ShaplEIG, show_progress=False), [], []
    for name, (problem, trees) in benchmark.pedantic(models, rounds=1).items():
        if problem.features > 25:
            continue
        problem = problem.take(slice(2))
        known = truths(problem, trees)
        spec = "shapley-gp[adaptive=true,budget=128]"
        ours = [timed(run, spec, problem, seed) for seed in range(10)]
        own_error = statistics.fmean(error(found, known) for found, _ in ours)
        theirs, their_time = timed(by_shapiq, peer, problem, 128)
        gains.append(error(theirs, known) / own_error)
        speeds.append(their_time / statistics.median(seconds for _, seconds in ours))
        print(f"{name}: {own_error:.2g}; {gains[-1]:.2f}; {their_time / 2:.0f} s a row")
    ratio("times less error", statistics.geometric_mean(gains))
    ratio("on the worst model", min(gains))
    ratio("times faster", statistics.geometric_mean(speeds), at_least=100)


@pytest.mark.parametrize("budget", [512, 2048])
def test_adaptive_gives_decoys_little(budget, benchmark, ratio):
    from bench.tasks.real import breast_cancer_decoys

    case = next(breast_cancer_decoys(0, rows=20))
    spec, ignored = f"shapley-gp[adaptive=true,budget={budget}]", case.references["dummies"].values
    mass = benchmark.pedantic(run, (spec, case.scored_problem), rounds=1).abs()
    ratio("per cent of the mass", 100 * float(mass[:, ignored].sum() / mass.sum()), at_most=1)


def by_orders(model, rows, pairs):
    """Mean marginal contributions over pairs of orders, by running sums in the first layer."""
    found = torch.zeros(rows.shape)
    for row, total in zip(rows, found, strict=True):
        added = model[0].weight.T * row[:, None]
        for _ in range(pairs):
            order = torch.randperm(len(row))
            both = torch.stack([order, order.flip(0)])
            sums = nn.functional.pad(added[both].cumsum(1), (0, 0, 1, 0)) + model[0].bias
            total.index_add_(
                0, both.flatten(), model[1:](sums.flatten(0, 1)).view(2, -1).diff().flatten()
            )
    return found.double() / (2 * pairs)


@pytest.mark.parametrize(
    ("features", "width", "activation"),
    [(100, 128, nn.ReLU), (200, 64, nn.GELU), (300, 128, nn.ReLU), (1000, 64, nn.ReLU)],
)
def test_gradient_against_ig_and_gp(features, width, activation, benchmark, ratio):
    table, labels = datasets.make_classification(
        1500, features, n_informative=features // 4, n_clusters_per_class=3, random_state=3
    )
    table = standard(table)
    with seeded(0):
        model = trained(mlp(features, width, activation), table, labels)
        known = [by_orders(model, torch.tensor(table[:ROWS]), 200) for _ in range(2)]
    # Timed on 200 rows, so that shapley-gp's set-up is shared out.
    problem = bench.Problem(model, table[:200])

    def scored(spec):
        found, seconds = min((timed(run, spec, problem) for _ in range(2)), key=lambda run: run[1])
        return error(found[:ROWS], known), seconds

    benchmark.pedantic(run, ("shapley-gradient", problem), rounds=1)
    gains = []
    for passes in (50, 256):
        ours, seconds = scored(f"shapley-gradient[budget={passes}]")
        path = error(run(f"ig[steps={passes}]", problem.take(slice(ROWS))), known)
        budget = max(2 * features + 2, 2 * passes)
        while (fitted := scored(f"shapley-gp[budget={budget}]"))[1] < seconds:
            budget = int(budget * 1.1)
        print(
            f"\n{passes} passes: {ours:.2g} in {seconds:.2g} s; ig {path:.2g}; "
            f"shapley-gp at {budget}: {fitted[0]:.2g} in {fitted[1]:.2g} s"
        )
        gains.append((passes, path / ours, fitted[0] / ours))
    for passes, over_ig, over_gp in gains:
        # On a smooth network `ig` is itself close, so the target over it is for the default budget.
        least = 10 if passes == 256 else None
        ratio(f"times less error than ig at {passes} passes", over_ig, at_least=least)
        ratio(f"than shapley-gp in the time of {passes}", over_gp, at_least=4)


@pytest.mark.parametrize("name", ["CNN, digits", "bidder"])
def test_gradient_where_it_loses(name, benchmark, ratio):
    problem, _ = models()[name]
    known = truths(problem, None)
    ours = benchmark.pedantic(run, ("shapley-gradient", problem), rounds=1)
    theirs = error(run("shapley-gp", problem), known)
    ratio("times shapley-gp's error", error(ours, known) / theirs, at_most=20)


@pytest.mark.parametrize("size", [16, 100])
def test_gp_on_a_background_against_kernelshap(size, benchmark, ratio):
    problem, trees = models()["XGBoost, clusters"]
    with seeded(1):
        rows = torch.randn(size, problem.features).double()
    problem = bench.Problem(problem.model, problem.inputs, background=rows, averaged=True)
    known, budget = truths(problem, trees), 128 * size
    ours = benchmark.pedantic(run, (f"shapley-gp[budget={budget}]", problem), rounds=1)
    theirs = error(run(f"kernelshap[budget={budget}]", problem), known)
    ratio(f"({theirs:.2g} at {budget}) times less error", theirs / error(ours, known), at_least=3)

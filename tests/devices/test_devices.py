"""The device and the precision, on the simulated GPU."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn

import bench
from bench import cli
from bench.core import batching, devices
from bench.core.calling import attribute
from bench.registry.entries import METHODS, METRICS, TASKS
from bench.registry.specs import resolve, resolve_one
from bench.running import measure
from bench.running.prepare import prepare
from tests.inner import explained

ROWS = torch.linspace(-1, 2, 24).view(6, 4).sin()
WEIGHTS = torch.tensor([1.0, -2.0, 3.0, 0.5]) / 3
QUICK = {"methods": "perturbation", "metrics": "local_accuracy", "jobs": 0, "quiet": True}


def linear():
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.data = WEIGHTS[None].clone()
    return layer


def machines(results):
    return {cell.machine.device for cell in results.records.values()}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(4),
        lambda x: x @ WEIGHTS,
        lambda x: np.asarray(x.detach()),
        lambda x: torch.ones(9)[x.argmax(1)],
        lambda x: x.detach().normal_(generator=torch.Generator()),
        lambda x: x.long() @ x.long().T,
        lambda x: torch.autograd.grad(x.square().sum(), x)[0].numpy(),
    ],
)
def test_the_simulation_refuses_what_a_gpu_refuses(mistake, card):
    mistake(ROWS.clone().requires_grad_())
    with pytest.raises((RuntimeError, TypeError), match="cuda"):
        mistake(ROWS.cuda().requires_grad_())


@pytest.mark.parametrize("name", ["lstm", "resnet", "bert"])
def test_a_network_scores_as_on_the_cpu(name, card, own_model, on_both):
    methods, metrics = "deeplift-complete,shapley-gp", "deletion,shapley_error,model_randomisation"
    results = on_both(1e-4, **own_model(name), rows=2, methods=methods, metrics=metrics)
    assert machines(results) == {"cuda"} and set(results.cells.status) == {"ok"}


def test_the_pilot_and_the_references_run_on_the_gpu(card, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "cache"))
    asked = QUICK | {"metrics": "shapley_error,deletion", "out": tmp_path / "run"}
    bench.run(model=linear(), data=ROWS, baseline="zero", device="cuda", **asked)
    assert set(card.products) == {"cuda"}


def test_a_tasks_reference_is_computed_on_the_gpu(card, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path))
    bench.task("line")(lambda seed: bench.Case("line", bench.Problem(linear(), ROWS)))
    prepared = prepare(resolve_one(TASKS, "line"), 0, resolve(METRICS, "shapley_error"), "cuda")
    known = prepared.cases[0].case.references["shapley"]
    assert known.values.is_cuda and set(card.products) == {"cuda"}
    torch.testing.assert_close(known.values.cpu(), ROWS * WEIGHTS)


@pytest.mark.parametrize("task", ["bidder[rows=5]", "connect-four[games=4]", "digits"])
def test_a_whole_case_moves(task, request):
    bound = resolve_one(TASKS, task)
    prepare(bound, 0, [])  # trains it, which the simulation would slow down
    request.getfixturevalue("card")
    case = prepare(bound, 0, [], "cuda").cases[0].case
    problem = case.problem
    tensors = [problem.inputs, problem.baseline, problem.background, case.targets, case.blocks]
    tensors += [t for known in case.references.values() for t in (known.values, known.rows)]
    tensors += [*problem.model.parameters(), *problem.model.buffers()]
    assert all(tensor.is_cuda for tensor in tensors if tensor is not None)


def test_a_batch_is_fitted_to_the_card_unless_it_was_asked_for(card):
    model = nn.Sequential(nn.Linear(4, 2**16), nn.ReLU(), nn.Linear(2**16, 1))

    @bench.task("wide")
    def wide(seed, *, batch: int = 0):
        explainer = bench.Explainer(model, baseline=0, batch=batch or None)
        return explained(explainer, ROWS).case

    def batch(spec, gigabytes):
        card.memory = gigabytes * 2**30
        prepared = prepare(resolve_one(TASKS, spec), 0, [], "cuda")
        return prepared.cases[0].case.problem.batch_rows

    # A row holds two layers of 2**16 floats, which is 2**19 bytes, and may fill a fifth.
    assert batch("wide", 5) == pytest.approx(2**11, rel=0.01)
    assert batch("wide", 80) == pytest.approx(2**15, rel=0.01)
    assert batch("wide[batch=3]", 80) == 3


@pytest.mark.parametrize("method", ["shapley-gp", "shapley-sampling", "perturbation"])
def test_more_passes_take_no_more_trips_between_the_devices(method, card, own_model):
    given = own_model("resnet", 1)
    case = explained(
        bench.Explainer(given["model"], by="patch:8", device="cuda"), given["data"]
    ).case
    bound, trips = resolve_one(METHODS, method), []
    for batch in (64, 8):
        card.trips.clear()
        attribute(bound, replace(case.scored_problem, batch=batch))
        trips.append(card.trips.total())
    assert 0 < trips[1] <= trips[0]


class Untidy(nn.Module):
    """Its tensors are neither parameters nor buffers."""

    def __init__(self):
        super().__init__()
        self.weights, self.shifts = WEIGHTS.clone(), {"all": [torch.ones(4)]}
        self.device = torch.device("cpu")

    def forward(self, rows):
        return (rows.to(self.device) + self.shifts["all"][0]) @ self.weights


def test_plain_tensors_move_in_a_copy(card):
    model = Untidy()
    values = bench.explain(model, ROWS, device="cuda")
    assert values.is_cuda and not model.weights.is_cuda and not model.shifts["all"][0].is_cuda
    torch.testing.assert_close(values.cpu(), ROWS * WEIGHTS)


def test_ids_and_their_mask_move(card, own_model):
    given = own_model("bert")
    inputs = dict(given["tokenizer"](given["data"], padding=True, return_tensors="pt"))
    on_gpu, on_cpu = (bench.explain(given["model"], inputs, device=d) for d in ("cuda", "cpu"))
    assert on_gpu["input_ids"].is_cuda
    torch.testing.assert_close(on_gpu["input_ids"].cpu(), on_cpu["input_ids"])


def test_the_command_explains_on_the_gpu(card, tmp_path):
    (tmp_path / "line.py").write_text(
        "import torch\nmodel = torch.nn.Linear(4, 1)\nmodel.weight.data.fill_(2)\n"
    )
    pd.DataFrame(ROWS.numpy(), columns=list("abcd")).to_csv(tmp_path / "rows.csv", index=False)
    line = ["explain", "--model", f"{tmp_path}/line.py:model", "--data", f"{tmp_path}/rows.csv"]
    line += ["--baseline", "zero", "--device", "cuda"]
    assert cli.main([*line, "--out", f"{tmp_path}/values.csv"]) == 0
    values = pd.read_csv(tmp_path / "values.csv")[list("abcd")]
    np.testing.assert_allclose(values, 2 * ROWS, rtol=1e-5)
    assert cli.main([*line, "--row", "1"]) == 0
    assert set(card.products) == {"cuda"}


def test_an_explanation_from_the_gpu_reads_as_any_other(card):
    explanation = bench.Explainer(linear(), torch.zeros(2, 4), device="cuda")(ROWS)
    np.testing.assert_allclose(explanation.to_shap().values, ROWS * WEIGHTS, rtol=1e-5)
    assert len(explanation.to_frame()) and repr(explanation[0])


def test_an_exported_program_moves(request):
    class Ramp(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = linear()

        def forward(self, rows):
            return self.layer(rows * torch.arange(4.0))

    program = torch.export.export(Ramp(), (ROWS,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    module = program.module()
    request.getfixturevalue("card")
    values = bench.explain(module, ROWS, "perturbation", device="cuda")
    assert values.is_cuda
    torch.testing.assert_close(values.cpu(), ROWS * WEIGHTS * torch.arange(4))


def test_a_function_around_a_network_on_the_cpu_is_refused(card, tmp_path):
    network = linear()
    with pytest.raises(bench.UsageError, match="put it on the device yourself"):
        bench.explain(lambda rows: network(rows), ROWS, device="cuda")
    with pytest.raises(bench.UsageError, match="tensors only on the CPU"):
        bench.explain(lambda rows: network(torch.as_tensor(rows)), ROWS, device="cuda")
    bench.task("shut")(lambda seed: bench.Case("", bench.Problem(lambda x: network(x), ROWS)))
    with pytest.raises(bench.UsageError, match="put it on the device yourself"):
        prepare(resolve_one(TASKS, "shut"), 0, [], "cuda")


@pytest.mark.parametrize("form", ["module", "function", "function that moves its rows"])
def test_a_model_on_the_gpu_is_recorded_as_running_there(form, card, tmp_path):
    network = linear().cuda()
    model = {
        "module": network,
        "function": lambda rows: network(rows),
        "function that moves its rows": lambda rows: network(rows.cuda()),
    }[form]
    results = bench.run(model=model, data=ROWS, baseline="zero", out=tmp_path / "run", **QUICK)
    assert machines(results) == {"cuda"} and not results.failed
    assert results.manifests[0].request["device"] == "cuda"
    assert set(card.products) == {"cuda"}


def test_a_module_on_the_gpu_comes_to_the_cpu_if_asked(card):
    network = linear().cuda()
    assert not bench.explain(network, ROWS.cuda(), device="cpu").is_cuda
    assert network.weight.is_cuda


def test_a_task_without_a_network_stays_on_the_cpu(card, tmp_path):
    def model(rows):
        return torch.from_numpy(rows.numpy().sum(1))

    bench.task("plain", seeds=1)(lambda seed: bench.Case("", bench.Problem(model, ROWS)))
    results = bench.run("plain", device="cuda", out=tmp_path / "run", **QUICK)
    assert machines(results) == {"cpu"} and "ran on the CPU" in results.text()


def switches():
    backends = torch.backends
    newer = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    older = backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    return [kernels.fp32_precision for kernels in newer], older


@pytest.mark.parametrize("users", ["highest", "high", "medium"])
def test_tf32_is_off_and_the_users_switches_are_put_back(users, card, own_model, request):
    given = own_model("resnet")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(users)
    before = switches()
    bench.explain(given["model"], given["data"], "gradient", device="cuda")
    assert "tf32" not in card.products and switches() == before


def test_tf32_on_request(card, own_model, tmp_path):
    given = own_model("resnet")
    asked = {"method": "deeplift-complete", "by": given["by"], "device": "cuda"}
    exact = bench.explain(given["model"], given["data"], **asked)
    with pytest.warns(UserWarning, match="in tf32, rounding leaves"):
        rounded = bench.explain(given["model"], given["data"], precision="tf32", **asked)
    assert 0 < (rounded - exact).abs().max() < 0.02 * exact.abs().max()
    card.products.clear()
    results = bench.run(**given, device="cuda", precision="tf32", out=tmp_path / "run", **QUICK)
    assert card.products["tf32"] and not results.failed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "tf32"}, "tf32 is for a GPU"),
        ({"device": "mps"}, "mps lacks the float64"),
        ({"device": torch.device("cuda", 1)}, "CUDA_VISIBLE_DEVICES=1"),
        ({"device": "gpu"}, "unknown device"),
        ({"device": "cuda", "model": LinearRegression().fit(ROWS, ROWS[:, 0])}, "an estimator"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message, card, tmp_path):
    options = {"model": linear(), "baseline": "zero"} | options
    with pytest.raises(bench.UsageError, match=message):
        bench.explain(inputs=ROWS, **options)
    with pytest.raises(bench.UsageError, match=message):
        bench.run(data=ROWS, out=tmp_path / "run", **options)


@pytest.mark.parametrize("own", [{}, {"model": linear(), "data": ROWS}])
def test_a_precision_is_refused_for_built_in_tasks(own, card):
    with pytest.raises(bench.UsageError, match="--precision"):
        bench.run("digits", device="cuda", precision="tf32", **own)


@pytest.mark.parametrize(
    ("message", "mismatch"),
    [
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu!", True),
        (
            "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be "
            "the same",
            True,
        ),
        ("Input type (double) and bias type (float) should be the same", False),
    ],
)
def test_torchs_messages_for_mixed_devices_are_known(message, mismatch):
    assert devices.is_mismatch(RuntimeError(message)) == mismatch


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_switch_that_is_set_again_after_explaining_still_reaches_the_kernels(device, start):
    program = f"""
import torch, bench
from tests.devices.simulation import simulated
backends = torch.backends
backends.fp32_precision = "tf32"
with simulated():
    bench.explain(torch.nn.Linear(4, 1), torch.ones(2, 4), device="{device}")
backends.fp32_precision = "ieee"
kernels = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
print({{part.fp32_precision for part in kernels}})
"""
    assert start("-c", program).communicate()[0] == "{'ieee'}\n"


def test_loading_a_gpus_kernels_is_not_charged_to_a_method(card):
    loaded = set()

    @bench.method("loading", takes="rows")
    def loading(problem):
        if len(problem.inputs) not in loaded:
            loaded.add(len(problem.inputs))
            time.sleep(0.4)
        return problem.inputs

    method = resolve_one(METHODS, "loading")
    case = bench.Case("", bench.Problem(linear().cuda(), ROWS.cuda()))
    measure.warm_up(method, case, 0)
    assert measure.measure(method, case, 0)[1].wall_seconds < 0.4


def test_a_batch_stays_within_the_limit_of_cudas_grids(card):
    assert batching.fitted(bench.Problem(linear().cuda(), ROWS.cuda())).batch_rows == 2**15


def test_a_model_on_mps_is_explained_on_the_cpu(card, monkeypatch):
    network, rows = linear().cuda(), ROWS.cuda()
    monkeypatch.setattr("tests.devices.simulation.CUDA", torch.device("mps"))
    assert network.weight.device.type == "mps"
    explanation = bench.Explainer(network, baseline=0)(rows)
    np.testing.assert_allclose(explanation.values, ROWS * WEIGHTS, rtol=1e-5)
    assert "a copy on the CPU" in explanation.notes[-1] and network.weight.device.type == "mps"
    assert set(card.products) == {"cpu"}

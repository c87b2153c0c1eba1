import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.core import torch_names
from bench.core.isolation import isolate
from bench.subjects.models import parcel


def shares(a, b):
    return torch._C._data_address(a) == torch._C._data_address(b)


def test_torch_still_has_its_private_copy_on_write():
    tensor = torch.ones(3)
    assert shares(torch_names.copy_on_write(tensor), tensor), "Tensor._lazy_clone has moved"


def test_weights_are_copied_once_and_then_shared_through_any_passes():
    users = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    master = isolate(users)
    private = isolate(master)
    private(torch.ones(2, 3, requires_grad=True)).sum().backward()
    for name, weight in private.state_dict().items():
        assert shares(weight, master.state_dict()[name])
        assert not shares(weight, users.state_dict()[name])


def test_a_model_that_arrives_in_a_worker_is_not_copied_again():
    arrived = parcel.unpack(parcel.pack(nn.Linear(3, 3)))
    assert shares(isolate(arrived).weight, arrived.weight)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.zero_(),
        lambda weight: weight.numpy().fill(0),
        pytest.param(
            lambda weight: np.from_dlpack(weight).view().__setitem__(..., 0),
            marks=pytest.mark.skipif(
                not np.from_dlpack(torch.ones(1)).flags.writeable,
                reason="this NumPy cannot write through DLPack",
            ),
        ),
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: torch.mul(weight, 0, out=weight.view(3, 3)),
    ],
)
def test_no_kind_of_write_reaches_another_copy(write):
    master = isolate(nn.Linear(3, 3))
    before, first, second = master.weight.clone(), isolate(master), isolate(master)
    write(first.weight)
    assert not first.weight.any()
    assert torch.equal(master.weight, before) and torch.equal(second.weight, before)


def test_tied_weights_stay_tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    private = isolate(isolate(net))
    assert private[0].weight is private[1].weight


def test_a_metric_cannot_alter_what_the_next_method_sees(run_toy):
    @bench.metric("wrecker", better="higher")
    def wrecker(evaluation):
        for weight in evaluation.problem.model.parameters():
            weight.data.zero_()
        return 0.0

    results = run_toy("exact[tag=[1,2]]", metrics="total_ordering,wrecker", seeds=1)
    board = results.leaderboard().set_index("method").total_ordering
    assert board["exact[tag=1]"] == board["exact[tag=2]"] == 1


def test_a_backward_pass_leaves_a_functions_network_alone(run_toy):
    net, scale = nn.Linear(3, 1), torch.ones(3, requires_grad=True)

    @bench.task("wrapped", metrics="local_accuracy", seeds=1)
    def wrapped(seed):
        yield bench.Case("f", bench.Problem(lambda x: net(x * scale)[:, 0], torch.ones(4, 3)))

    @bench.method("backward")
    def backward(problem):
        x = problem.inputs.requires_grad_()
        problem.model(x).sum().backward()
        return x.grad

    assert run_toy("backward", "wrapped").failed == 0
    assert all(w.grad is None and w.requires_grad for w in (scale, *net.parameters()))

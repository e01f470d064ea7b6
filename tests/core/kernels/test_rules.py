"""Each rule of the linearising kernel against float64 autograd: both ways, as torch operators and as compiled loops."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from stretchmap_core.kernels.compiled import compiler
from stretchmap_core.kernels.linear import plan as planning
from stretchmap_core.kernels.linear.passes import Walk, pull, push
from stretchmap_core.kernels.linear.plan import Plan
from tests.core.kernels.networks import CPU, LONG_JOB, branch_of, jacobians
from tests.core.maps.networks import Function

WEIGHT = torch.linspace(-1, 2, 60).sin()


def weight(x, *shape):
    return WEIGHT[: torch.Size(shape).numel()].reshape(shape).to(x.dtype)


def gained(norm):
    for each in norm.parameters():
        nn.init.normal_(each)
    return norm


def conv(*args, **options):
    return lambda: nn.Sequential(nn.Tanh(), nn.Conv2d(*args, **options))


def encoder(**options):
    return nn.TransformerEncoderLayer(12, 3, 20, dropout=0, batch_first=True, **options)


def of(function):
    return lambda: Function(function)


# name -> what makes the module, and the shape of a point
RULES = {
    "dense on tokens": (lambda: nn.Linear(5, 70), (7, 5)),
    "weight on the left": (of(lambda x: torch.addmm(weight(x, 4, 1), weight(x, 4, 3), x[0])), (3, 5)),
    "matrix times vector": (of(lambda x: weight(x, 4, 3) @ x[0]), (3,)),
    "stack of weights": (of(lambda x: weight(x, 2, 3, 4) @ x[0] @ weight(x, 2, 5, 2)), (2, 4, 5)),
    "square of a matrix": (of(lambda x: x[0] @ x[0]), (3, 3)),
    "product of transposes": (of(lambda x: (x[0].mT @ x[0].sin()).mT), (2, 19, 3)),
    "post-norm encoder": (lambda: encoder(activation="gelu"), (5, 12)),
    "pre-norm encoder": (lambda: encoder(norm_first=True), (9, 12)),
    "causal attention": (
        of(lambda x: functional.scaled_dot_product_attention(x, x.cos(), x, is_causal=True)),
        (2, 5, 3),
    ),
    "convolution": (conv(5, 6, 3, padding=1), (5, 4, 3)),
    "grouped, dilated": (conv(4, 6, (3, 2), padding=(1, 0), dilation=(2, 1), groups=2), (4, 6, 5)),
    "strided": (conv(5, 3, 3, stride=(2, 3), padding=1, bias=False), (5, 6, 8)),
    "overpadded": (conv(5, 3, 1, padding=2), (5, 3, 3)),
    "stem": (conv(3, 8, 7, stride=2, padding=3), (3, 9, 10)),
    "patches": (conv(3, 8, 4, stride=4), (3, 9, 8)),
    "one axis": (lambda: nn.Conv1d(2, 3, 4, stride=3), (2, 12)),
    "three axes": (lambda: nn.Conv3d(2, 3, 2, padding=1), (2, 2, 3, 2)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 6, 3, stride=2, padding=1, output_padding=1), (2, 3, 3)),
    "transposed to an image": (lambda: nn.ConvTranspose2d(5, 1, 4, stride=2, padding=1), (5, 3, 4)),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), (3, 6, 5)),
    "global pool": (lambda: nn.AdaptiveAvgPool2d(1), (3, 4, 2)),
    "layer norm": (lambda: gained(nn.LayerNorm(37)), (3, 37)),
    "layer norm of planes": (lambda: nn.LayerNorm([3, 4], elementwise_affine=False), (2, 3, 4)),
    "group norm": (lambda: gained(nn.GroupNorm(2, 4)), (4, 3, 3)),
    "softmax": (lambda: nn.Softmax(-1), (2, 21)),
    "softmax across": (lambda: nn.Softmax(1), (3, 4)),
    "permute": (of(lambda x: x.permute(2, 0, 3, 1).flatten(1).t()), (2, 3, 4)),
    "slices": (of(lambda x: x[:, 1::2] * x[:, :-3] + x[:, -1:]), (6,)),
    "selections": (of(lambda x: x[:, 0] * x[:, -1] - x[..., 1, None].sum()), (3, 4)),
    "split": (of(lambda x: (parts := x.split([2, 1, 2], 1))[0] * parts[2].sigmoid()), (5, 2)),
    "join": (of(lambda x: torch.cat([x, weight(x, 1, 2, 2), x.exp(), x], -1)), (2, 3)),
    "broadcast": (of(lambda x: x.mean(1) + x * x.sum((1, 2), keepdim=True) + x[0, :1].expand(4, 3)), (4, 3)),
    "scales": (of(lambda x: 2 - (x * weight(x, 3) - 1).tanh() / 3), (2, 3)),
    "mask of another tensor": (of(lambda x: torch.where(x.flip(1)[:, :1] > 0, x, x * x)), (4,)),
    **{each.__name__: (each, (2, 19)) for each in (nn.Tanh, nn.Sigmoid, nn.ReLU, nn.GELU, nn.SiLU, nn.Mish)},
}
WITHOUT_A_RULE = {
    "sort": (of(lambda x: x.sort(1).values * x.cumsum(1)), (5,)),
    "gather": (of(lambda x: x.gather(1, x.argmax(1, keepdim=True)) * x.tanh()), (5,)),
    "upsampling": (lambda: nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(2, 5, 3)), (2, 3, 3)),
    "dilated pool": (lambda: nn.Sequential(nn.Conv2d(2, 5, 1), nn.MaxPool2d(2, dilation=2)), (2, 5, 5)),
    "complex numbers": (of(lambda x: torch.fft.rfft(x).abs().tanh()), (6,)),
    "moments of a norm": (of(lambda x: torch.native_layer_norm(x, [5], None, None, 1e-5)[0].log_softmax(1)), (5,)),
}


def assert_both_ways(module, points, job, tolerance=2e-5):
    plan = Plan(branch_of(module, points).function, CPU, job)
    walk, expected = Walk(plan, [points[:, None]]), jacobians(module, points)
    taken, (x,), (y,) = list(walk), plan.inputs, plan.outputs
    torch.testing.assert_close(walk.outputs[0], torch.stack([module(each[None]).flatten() for each in points]))
    # The same directions at every point, as for a whole Jacobian, and one of its own at each, as for Lanczos.
    for directions, count in ((3, 1), (1, len(points))):
        v, u = (torch.randn(directions, count, size, dtype=points.dtype) for size in expected.shape[:0:-1])
        found = push(plan, taken, x, v, [y])[0], pull(plan, taken, y, u, x)
        wanted = (expected @ v.double()[..., None])[..., 0], (u.double()[..., None, :] @ expected)[..., 0, :]
        for ours, theirs in zip(found, wanted, strict=True):
            assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()
    return walk


def built(case, dtype=torch.float32):
    torch.manual_seed(0)
    make, shape = case
    return make().eval().requires_grad_(False).to(dtype), torch.randn(3, *shape, dtype=dtype)


@pytest.mark.parametrize("way", ["torch", "compiled", "float64"])
@pytest.mark.parametrize("name", RULES)
def test_each_rule_matches_float64_autograd(name, way, monkeypatch):
    if name != "mask of another tensor":
        monkeypatch.delattr(planning, "general")
    module, points = built(RULES[name], torch.float64 if way == "float64" else torch.float32)
    assert_both_ways(module, points, LONG_JOB if way == "compiled" else 0, 1e-12 if way == "float64" else 2e-5)


@pytest.mark.parametrize("name", WITHOUT_A_RULE)
def test_other_operators_go_through_autograd_one_by_one(name):
    assert_both_ways(*built(WITHOUT_A_RULE[name]), LONG_JOB)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    channels=st.integers(1, 4),
    axes=st.tuples(*[st.tuples(*(st.integers(1, most) for most in (5, 4, 3, 9)), st.integers(0, 4))] * 2),
)
def test_convolutions_of_few_channels_are_transposed_exactly(channels, axes):
    size, stride, dilation, more, padding = zip(*axes, strict=True)
    shape = [gap * (each - 1) + rest for each, gap, rest in zip(size, dilation, more, strict=True)]
    assert_both_ways(*built((lambda: nn.Conv2d(channels, 3, size, stride, padding, dilation), (channels, *shape))), 0)


POOLS = [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 3), (3, 1), ceil_mode=True)]
ORDERS = {
    "alone": lambda pool: [pool],
    "ReLU first": lambda pool: [nn.ReLU(), pool],
    "ReLU last": lambda pool: [pool, nn.ReLU()],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("pool", POOLS, ids=["tiling", "overlapping", "with gaps"])
def test_max_pools_pick_the_same_entries_and_see_their_ties(pool, order, monkeypatch):
    module, points = built((lambda: nn.Sequential(*ORDERS[order](pool)), (18, 4, 6)))
    assert not assert_both_ways(module, points, 0).touched.any()
    monkeypatch.delattr(planning, "general")
    points[1, 17, 0, :2], points[2, 3] = 9, -1
    assert assert_both_ways(module, points, LONG_JOB).touched.tolist() == [False, True, order == "alone"]


@pytest.mark.parametrize("layer", [nn.Tanh(), nn.Sigmoid(), nn.ReLU(), nn.SiLU(), nn.GELU(), nn.MaxPool2d(1)])
def test_compiled_loops_keep_the_digits_of_extreme_values(layer):
    sizes = torch.cat([torch.logspace(-30, 1, 95), torch.tensor([12.0, 25, 40, 1e4, 1e30])])
    points = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).reshape(1, 201, 1, 1)
    plan = Plan(branch_of(layer, points).function, CPU, LONG_JOB)
    walk = Walk(plan, [points[:, None]])
    slopes = push(plan, walk, plan.inputs[0], torch.ones(1, 1, 201), plan.outputs)[0].flatten()
    x = points.flatten().double()
    gate, rest, below = x.sigmoid(), (-x).sigmoid(), torch.special.ndtr(x)
    expected = {
        nn.Tanh: x.cosh() ** -2,
        nn.Sigmoid: gate * rest,
        nn.ReLU: (x > 0).double(),
        nn.SiLU: gate * (1 + x * rest),
        nn.GELU: below + x * (-x * x / 2).exp() / (2 * torch.pi) ** 0.5,
        nn.MaxPool2d: x**0,
    }[type(layer)]
    # torch's own GELU is no better than this in its tail, and both slopes pass through zero.
    least = 3e-7 if isinstance(layer, nn.GELU | nn.SiLU) else 1e-37
    torch.testing.assert_close(slopes.double()[:-1], expected[:-1], rtol=2e-6, atol=least)
    values = copy.deepcopy(layer)(points.double()).flatten()
    torch.testing.assert_close(walk.outputs[0][0].double(), values, rtol=2e-6, atol=2 * least, equal_nan=True)


@pytest.mark.parametrize("job", [0, LONG_JOB])
def test_a_confident_softmax_keeps_its_slope(job):
    points = torch.tensor([[25.0, 0.0]])
    plan = Plan(branch_of(nn.Softmax(-1), points).function, CPU, job)
    found = push(plan, Walk(plan, [points[:, None]]), plan.inputs[0], torch.eye(2)[:, None], plan.outputs)[0]
    assert found.flatten().tolist() == pytest.approx([each * torch.e**-25 for each in (1, -1, -1, 1)], rel=1e-5, abs=0)


@pytest.mark.parametrize("vectors", [(16, 8), (16, 4)], ids=["AVX2", "128 bits"])
def test_loops_are_right_for_narrower_vectors(vectors, monkeypatch):
    written = compiler._written
    monkeypatch.setattr(compiler, "_written", lambda *arguments: written(*arguments[:3], *vectors))
    monkeypatch.setattr(compiler, "_machine_code", compiler.cache(compiler._machine_code.__wrapped__))
    assert_both_ways(*built(RULES["post-norm encoder"]), LONG_JOB)


def test_a_short_job_compiles_nothing(monkeypatch):
    monkeypatch.delattr(compiler, "_machine_code")
    assert_both_ways(*built(RULES["post-norm encoder"]), job=1000)

import copy
import gc
import pickle

import numpy as np
import pytest
import torch

from runner.nn import as_op

DOUBLE = torch.float64


@as_op(
    [DOUBLE, DOUBLE, torch.int64],
    [DOUBLE, torch.int64],
    infer_shape=lambda a, b, n: [(a[0], b[1]), (a[0],)],
    gradient=lambda a, b, n, upstream, _: (n * upstream @ b.T, n * a.T @ upstream, None),
)
def product(a, b, n):
    return n * a @ b, a.argmax(axis=1)


def operands(rows=3):
    a, b = (torch.randn(*shape, dtype=DOUBLE, requires_grad=True) for shape in [(rows, 4), (4, 2)])
    return a, b, torch.tensor(3)


def test_values_and_gradients():
    a, b, n = operands()
    torch.testing.assert_close(product(a, b, n), (3 * a @ b, a.argmax(dim=1)))
    assert torch.autograd.gradcheck(lambda a, b: product(a, b, n)[0], (a, b))
    assert torch.autograd.gradcheck(lambda a: product(a, b.detach(), n)[0], (a,))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_it_compiles_whole(backend):
    compiled = torch.compile(lambda *x: product(*x)[0].sin().sum(), backend=backend, fullgraph=True)
    for rows in 3, 5:
        a, b, n = operands(rows)
        ours, theirs = compiled(a, b, n), (3 * a @ b).sin().sum()
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(each, (a, b)) for each in (ours, theirs)))


@pytest.mark.parametrize("infer_shape", [None, lambda shape: [None]])
def test_a_shape_that_depends_on_the_data_compiles(infer_shape):
    unique = as_op(torch.int64, torch.int64, infer_shape)(np.unique)
    whole = infer_shape is not None
    compiled = torch.compile(lambda x: unique(x + 1) * 2, backend="aot_eager", fullgraph=whole)
    assert compiled(torch.tensor([2, 0, 2])).tolist() == [2, 6]


def test_it_pickles():
    assert pickle.loads(pickle.dumps(product)) is product is copy.deepcopy(product)
    stored = pickle.dumps(as_op(DOUBLE, DOUBLE)(np.cumsum))
    gc.collect()  # Nothing is left of the original.
    assert pickle.loads(stored)(torch.ones(2)).tolist() == [1, 2]


def test_without_a_gradient_the_result_is_a_constant_of_its_own():
    x = torch.ones(2, requires_grad=True)
    same = as_op(torch.float32, torch.float32)(lambda x: x[::-1])
    assert not same(x).requires_grad and same(x.bfloat16()).dtype == torch.float32
    same(x).zero_()
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (as_op(torch.int64, DOUBLE)(np.sin), "declares torch.int64"),
        (as_op(DOUBLE, torch.int64)(np.sin), "gave float64"),
        (as_op(DOUBLE, DOUBLE)(lambda x: None), "gave None"),
        (as_op(DOUBLE, [DOUBLE, DOUBLE])(np.sin), "a tuple of 2"),
        (as_op([DOUBLE, DOUBLE], DOUBLE)(np.add), "takes 2 tensors"),
        (as_op(DOUBLE, DOUBLE, lambda shape: [3])(np.sin), r"shape \[2\], where \[3\]"),
        (
            as_op(DOUBLE, DOUBLE, gradient=lambda x, g: g[:1])(np.sin),
            "gradient of .*sin.* gave shape",
        ),
        (as_op(DOUBLE, DOUBLE)(lambda x: x.sort()), "read-only"),
    ],
)
def test_a_broken_declaration_is_named(op, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op(torch.ones(2, requires_grad=True)).sum().backward()

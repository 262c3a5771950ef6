"""grid_sample, deformable_attention and deform_roi_pool on tensors."""

import numpy as np
import pytest

import roicomp as rc
from tests.ops.test_points import BASIC, outcome
from tests.support import attention_inputs, interpreted, noise
from tests.torch.test_ops import close, torch


@pytest.mark.parametrize("case", BASIC, ids=str)
def test_autograd_gives_the_gradients_of_vjp(rng, case):
    arrays = case.inputs(rng)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = (case.f if "attention" in case.name else rc.interpret(case.f))(*tensors)  # one compile is enough
    gradients = torch.autograd.grad(y, tensors, torch.tensor(noise(np.random.default_rng(2), y.shape)))
    close([y, *gradients], list(map(torch.tensor, outcome(interpreted, case, arrays))), atol=1e-4, rtol=1e-4)


class Attention(torch.nn.Module):
    def forward(self, maps, locations, weights):
        value = torch.cat([x.flatten(1, 2) for x in maps], 1)
        return rc.deformable_attention(value, [x.shape[1:3] for x in maps], locations, weights)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_levels_and_queries_stay_dynamic(rng, how):
    def inputs(levels, queries):
        _, _, *samples = attention_inputs(rng, levels, queries=queries)
        return [torch.randn(2, *level, 2, 3) for level in levels], *map(torch.tensor, samples)

    first, second = inputs([(5, 7), (9, 4), (6, 8)], 10), inputs([(6, 5), (7, 7), (4, 9)], 11)
    if how == "compile":
        model = torch.compile(Attention(), backend="aot_eager", fullgraph=True, dynamic=True)
    else:
        free = torch.export.Dim.DYNAMIC
        shapes = [{1: free, 2: free}] * 3, {1: free}, {1: free}
        model = torch.export.export(Attention(), first, dynamic_shapes=shapes).module()
    close(model(*first), Attention()(*first))
    with torch.compiler.set_stance("fail_on_recompile"):
        close(model(*second), Attention()(*second))


def test_vmap_names_an_empty_batch():
    with pytest.raises(rc.ArgumentError, match="at least one"):
        torch.vmap(rc.grid_sample)(torch.ones(0, 1, 1, 2, 2), torch.ones(0, 1, 2, 2, 2))

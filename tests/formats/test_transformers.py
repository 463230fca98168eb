"""Hugging Face models with tiny random weights, as modules and as .pt2 files."""

import pytest
import torch
import transformers
from importing import assert_agrees, both_ways, imported
from models import First
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import texeltwin as tt

pytestmark = pytest.mark.filterwarnings("ignore:.*does not record")


@both_ways
def test_t5_in_both_precisions(route):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4
    )
    t5 = transformers.T5ForConditionalGeneration(config)
    # As in the published models, the squares of the activations are too large for fp16.
    t5.shared.weight.data *= 300
    module = First(t5, "input_ids", "decoder_input_ids", use_cache=False).eval()
    inputs = torch.randint(99, (2, 7)), torch.randint(99, (2, 5))
    graph = imported(route, module, inputs)
    want = module(*inputs).detach().numpy()
    for precision, tolerance in (("fp32", 1e-5), ("fp16", 5e-3)):
        (got,) = tt.compile(graph, "reference", precision=precision)(*inputs)
        assert abs(got - want).max() < tolerance * abs(want).max()


@both_ways
def test_a_static_cache_takes_a_prompt_and_then_single_tokens(route):
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=99,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
    ).eval()
    llama.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 16},
    )
    module = First(TorchExportableModuleWithStaticCache(llama), "input_ids", "cache_position")
    n = Dim("n", max=8)
    graph = imported(route, module, (torch.ones(1, 3).long(), torch.arange(3)), [{1: n}, {0: n}])
    with tt.compile(graph) as model:
        for start, end in ((0, 5), (5, 7), (7, 8), (8, 9)):
            inputs = torch.randint(99, (1, end - start)), torch.arange(start, end)
            assert_agrees(model, module, *inputs, tolerance=1e-5)

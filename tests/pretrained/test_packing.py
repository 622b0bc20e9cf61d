"""The packed path gives what transformers gives, and only models for which it does take it."""

import copy

import pytest
import torch
import transformers

from runner.pretrained import Contexts, Network
from runner.pretrained._packing import PackedRow
from runner.training.passes import BlockOptions
from tests.pretrained.tiny import ARCHITECTURES, experiment, lay_out

# Two are equal, two share a prompt as in DPO, one begins another, and one shares nothing.
PROMPTS = [[5, 6, 7, 8, 9, 3], [5, 6, 7, 8, 9, 3], [5, 6, 4], [5, 6, 4], [5, 6], [9] * 12]
ANSWERS = [[1, 2, 3, 4, 5, 6], [1, 2, 9], [7, 8], [7, 8], [4, 7], [3, 2, 1, 8, 8, 8, 8, 2]]
LLAMA = ARCHITECTURES["llama"]
MODELS = {kind: sizes for kind, sizes in ARCHITECTURES.items() if kind != "t5"} | {
    "granite": LLAMA | {"attention_multiplier": 0.1},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "initializer_range": 0.02},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}
PACKED = {"llama", "qwen3", "mistral", "gpt2", "granite"}


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return ids, ids > 0


def batch(prompts=PROMPTS, answers=ANSWERS):
    ids, mask = padded(prompts)
    return Contexts(ids, mask, torch.zeros_like(mask)), *padded(answers)


def model_of(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=16, **MODELS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def network_of(model):
    network = Network(model, limit=256)
    network.choose_paths(batch([[1, 2], [1]], [[3], [4, 5]]))
    network.verify_next_batch()
    return network


def loss_of(network):
    contexts, answers, real = batch()
    states = network.states(contexts, answers, real)
    return network.cross_entropy(states, answers[real], torch.ones(len(states)))


def test_shared_beginnings_occur_once():
    ids, mask = padded([[1, 2, 3, 4], [7], [1, 2, 5], [1, 2], [1, 2, 5]])
    row = PackedRow(ids, mask)
    tokens = row.inputs["input_ids"][0]
    assert tokens[tokens > 0].tolist() == [1, 2, 3, 4, 5, 7]
    assert row.inputs["position_ids"][0, :6].tolist() == [0, 1, 2, 3, 2, 0]
    assert torch.equal(tokens[row.places][mask], ids[mask])


@pytest.mark.parametrize(
    "kind, variant",
    [*((kind, "") for kind in MODELS), *(("llama", v) for v in ("eager", "recomputed", "frozen"))],
)
def test_loss_and_gradients_are_transformers_own(kind, variant):
    model = model_of(kind)
    model.get_output_embeddings().requires_grad_(variant != "frozen")
    if variant == "eager":
        model.set_attn_implementation("eager")
    theirs, expected = copy.deepcopy(model), 0
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        labels = torch.tensor([[-100] * len(prompt) + answer])
        expected += theirs(torch.tensor([prompt + answer]), labels=labels).loss * len(answer)
    expected.backward()

    network, runs = network_of(model), []
    if variant == "recomputed":
        norm = model.model.layers[0].input_layernorm
        norm.register_forward_hook(lambda *_: runs.append(torch.is_grad_enabled()))
    with BlockOptions(model, compile=False, recompute=variant == "recomputed").applied():
        loss = loss_of(network)
        loss.backward()
    assert sum(runs) == (2 if variant == "recomputed" else 0)
    assert network.packs == (kind in PACKED and variant != "eager")
    torch.testing.assert_close(loss, expected)
    for ours, own in zip(model.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, own.grad, rtol=1e-3, atol=1e-4)


def test_a_difference_that_only_long_examples_show_ends_packing():
    model = model_of("llama")

    def reverse_late_columns(_, __, embedded):
        return torch.cat([embedded[:, :8], embedded[:, 8:].flip(2)], dim=1)

    model.get_input_embeddings().register_forward_hook(reverse_late_columns)
    network = network_of(model)
    assert network.packs
    loss = loss_of(network)
    assert not network.packs
    assert loss == loss_of(network)


def test_verifying_in_training_keeps_dropout_random_numbers_and_gradients():
    model, gradients = model_of("gpt2", resid_pdrop=0.3, attn_pdrop=0.3), []
    network = network_of(model)
    model.train()
    for _ in "verifying", "verified":
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            gradients.append(torch.autograd.grad(loss_of(network), list(model.parameters())))
    assert network.packs and model.transformer.drop.training
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("kind, words", [("llama", "packed"), ("mamba", "padded")])
def test_the_check_says_which_path_is_used(kind, words):
    lay_out(kind=kind)
    ours = experiment("model.adapter=None")
    assert f"{words} batches" in ours.summary()

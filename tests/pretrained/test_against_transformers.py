"""A pretrained decoder computes what transformers does, one example at a time."""

import pytest
import torch
import transformers

from runner.graph import Graph
from tests.pretrained.tiny import ARCHITECTURES, PAIRS, experiment, lay_out, load_class

WHOLE = "model.adapter=None"


def prompt_ids(kind, prompt):
    words = transformers.AutoTokenizer.from_pretrained("base")
    if kind == "t5":
        return words.encode(prompt)
    turn = [{"role": "user", "content": prompt}]
    return words.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)


def their_loss(model, kind, prompt, answer):
    """The summed loss of one example, and its number of tokens."""
    words = transformers.AutoTokenizer.from_pretrained("base")
    start, end = prompt_ids(kind, prompt), [*words.encode(answer), words.eos_token_id]
    ids, labels = (start, end) if kind == "t5" else (start + end, [-100] * len(start) + end)
    return model(torch.tensor([ids]), labels=torch.tensor([labels])).loss * len(end), len(end)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_gradients_scores_and_answers_are_transformers_own(kind):
    lay_out(kind=kind)
    theirs = load_class(kind).from_pretrained("base")
    losses, sizes = zip(*(their_loss(theirs, kind, *pair) for pair in PAIRS.items()), strict=True)
    sum(losses).backward()

    ours = experiment(WHOLE, "max_steps=0")
    ours.check()
    decoder = ours.section("model")
    (corpus,) = ours._plan().corpora.values()
    (loss,) = Graph([decoder.cost]).train()(corpus.take(range(4)), [decoder.cost])
    loss.total.backward()
    assert float(loss.size) == sum(sizes)
    assert loss.total.item() == pytest.approx(sum(losses).item(), rel=1e-5)
    for name, parameter in theirs.named_parameters():
        found = decoder.model.get_parameter(name).grad
        torch.testing.assert_close(found, parameter.grad, rtol=1e-3, atol=1e-3, msg=name)

    ours.train()
    scores = ours.score(list(PAIRS), list(PAIRS.values()))
    assert scores == pytest.approx([-each.item() for each in losses], rel=1e-4)
    words = transformers.AutoTokenizer.from_pretrained("base")
    for prompt, answer in zip(PAIRS, ours.predict(list(PAIRS)), strict=True):
        ids = torch.tensor([prompt_ids(kind, prompt)])
        mask = torch.ones_like(ids)
        made = theirs.generate(ids, attention_mask=mask, max_new_tokens=24, do_sample=False)[0]
        made = made[1:] if kind == "t5" else made[ids.shape[1] :]
        assert answer == words.decode(made, skip_special_tokens=True)

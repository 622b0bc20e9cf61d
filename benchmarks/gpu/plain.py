"""The same model as a plain `nn.Transformer` loop: autocast, fused Adam, pinned batches."""

import time

import torch
from torch import nn

from benchmarks.gpu.workload import DEPTH, HEADS, HIDDEN, VOCABULARY, WIDTH
from runner.nn import sinusoids
from runner.vocabulary import PAD, START


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.table.weight, std=WIDTH**-0.5)
        self.register_buffer("positions", sinusoids(0, 128, WIDTH, "cpu"))
        self.dropout = nn.Dropout(0.1)
        self.core = nn.Transformer(
            WIDTH, HEADS, DEPTH, DEPTH, HIDDEN, 0.1, batch_first=True, norm_first=True
        )
        for module in self.core.modules():
            if isinstance(module, nn.MultiheadAttention):  # Ours has none of these to pay for.
                module.dropout, module.in_proj_bias, module.out_proj.bias = 0.0, None, None

    def embed(self, tokens):
        return self.dropout(self.table(tokens) * WIDTH**0.5 + self.positions[: tokens.shape[1]])

    def forward(self, source, target):
        inputs = nn.functional.pad(target[:, :-1], (1, 0), value=START)
        future = self.core.generate_square_subsequent_mask(target.shape[1], target.device)
        hidden = self.core(
            self.embed(source),
            self.embed(inputs),
            tgt_mask=future,
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        logits = nn.functional.linear(hidden, self.table.weight).flatten(0, 1)
        return nn.functional.cross_entropy(
            logits, target.flatten(), ignore_index=PAD, label_smoothing=0.1
        )


def epoch_ends(batches, epochs):
    """The time, in seconds, at which each epoch ended."""
    # cuDNN's attention builds a plan for each new shape, and real data keeps bringing new ones.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = Translator().cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.98), fused=True)
    pinned = [[each.pin_memory() for each in batch] for batch in batches]
    started, ends = time.perf_counter(), []
    for _ in range(epochs):
        for batch in pinned:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(*(each.cuda(non_blocking=True) for each in batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        ends.append(time.perf_counter() - started)
    return ends

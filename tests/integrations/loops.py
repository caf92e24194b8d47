"""Batches, a plain training loop, and a record of what the experts were really given."""

import functools

import numpy as np
import torch

from megatron_patches import load_run
from tests.integrations.tiny_models import EXPERTS, VOCABULARY
from tests.support.oracles import replay_id

LENGTH = 12


def batch(seed, pads=True):
    """Three sequences: one whole, one padded on the right and one on the left."""
    ids = torch.randint(VOCABULARY, (3, LENGTH), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    if pads:
        mask[1, -1 - seed % 5 :] = mask[2, : 1 + seed % 3] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def biases(model):
    state = model.state_dict()
    found = [state[key] for key in state if key.endswith(("e_score_correction_bias", "expert_bias"))]
    return np.stack([bias.flatten().numpy().copy() for bias in found])


def adam(model, **settings):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, **settings)


class Dispatch:
    """Hooks the experts, which `attach` never looks at, and counts only the passes that it is told to."""

    def __init__(self, model):
        blocks = [
            module
            for module in model.modules()
            if hasattr(module, "experts") and any("_bias" in key for key in module.state_dict())
        ]
        self.real, self.steps, self.counts = None, [], np.zeros((len(blocks), EXPERTS), int)
        for row, block in enumerate(blocks):
            block.experts.register_forward_pre_hook(functools.partial(self._note, row))

    @torch.compiler.disable
    def _note(self, row, module, args):
        if self.real is not None:
            self.counts[row] += np.bincount(args[1].numpy()[self.real].ravel(), minlength=EXPERTS)

    def counted(self, forward, inputs):
        """Returns `forward()`, which must run the model once on `inputs`."""
        self.real = inputs["attention_mask"].flatten().bool().numpy()
        output, self.real = forward(), None
        return output

    def backward(self, model, inputs):
        loss = self.counted(lambda: model(**inputs), inputs).loss
        loss.backward()
        return loss.item()

    def end_step(self):
        self.steps.append(self.counts)
        self.counts = np.zeros_like(self.counts)


def train(model, optimizer, dispatch, steps, micro_batches=2, rank=0):
    for step in steps:
        for micro in range(micro_batches):
            dispatch.backward(model, batch(100 * step + 10 * rank + micro))
        optimizer.step()
        optimizer.zero_grad()
        dispatch.end_step()


def assert_follows(folder, counts_SRE, bias_RE, replay=replay_id):
    """The run has these counts, and the biases of their float64 replay; `bias_RE` is the last of them."""
    run, counts_SRE = load_run(folder), np.array(counts_SRE)
    assert run.steps.tolist() == list(range(1, len(counts_SRE) + 1))
    np.testing.assert_array_equal(run.counts, counts_SRE)
    np.testing.assert_allclose(run.bias, replay(counts_SRE), atol=1e-7)
    np.testing.assert_array_equal(bias_RE, run.bias[-1])
    assert bias_RE.dtype == np.float32 and bias_RE.any()

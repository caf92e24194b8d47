"""Megatron's GPT data sets, with what a sample no longer shows: its pads, and where its documents end."""

from typing import Any

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, MockGPTDataset
from megatron.core.datasets.gpt_fim_dataset import GPTFIMDataset
from megatron.training import get_run_config
from megatron.training.datasets import providers
from torch import Tensor

#: Megatron's id for "no pad token".
NO_PAD = -1


class MaskedGPTDataset(GPTDataset):
    """The same samples in the same order, with two more fields where they apply.

    `padding_mask` marks the pads, which Megatron turns into token 0. `is_last` marks the tokens whose
    label belongs to another document; `cu_seqlens` does not say that of a sample's last token.
    """

    def _query_document_sample_shuffle_indices(self, idx: int) -> Any:
        text, documents, lengths = super()._query_document_sample_shuffle_indices(idx)
        config, tokens = self.config, text[: self.config.sequence_length]
        self._masks = {}
        if self._pad_token_id not in (None, NO_PAD):
            self._masks["padding_mask"] = tokens == self._pad_token_id
        if config.inter_document_masking or config.reset_attention_mask:
            is_last = np.zeros(len(tokens), bool)
            if config.inter_document_masking:
                is_last |= np.isin(np.arange(1, len(tokens) + 1), np.cumsum(lengths))
            if config.reset_attention_mask:
                is_last |= tokens == config.tokenizer.eod
            self._masks["is_last"] = is_last
        return text, documents, lengths

    def __getitem__(self, idx: int | None) -> dict[str, Tensor]:
        sample = super().__getitem__(idx)
        return sample | {name: torch.from_numpy(mask) for name, mask in self._masks.items()}


class MaskedMockDataset(MaskedGPTDataset, MockGPTDataset):
    pass


class MaskedFIMDataset(MaskedGPTDataset, GPTFIMDataset):
    pass


_MASKED = {GPTDataset: MaskedGPTDataset, MockGPTDataset: MaskedMockDataset, GPTFIMDataset: MaskedFIMDataset}


def every_rank_reads() -> bool:
    """Whether the layers of every stage need to know of the samples: their pads, documents or positions.

    Each rank then has a loader. A broadcast would bring the documents' lengths to the device, and the
    host would have to wait for them.
    """
    config = get_run_config().data.dataset
    try:
        has_pad = config.tokenizer.pad not in (None, NO_PAD)
    except Exception:  # as in Megatron's data set: each kind of tokenizer fails in its own way
        has_pad = False
    return bool(
        has_pad or config.inter_document_masking or config.reset_attention_mask or config.reset_position_ids
    )


def build_gpt_datasets(samples: list[Any], vp_stage: int | None = None, data_config: Any = None) -> Any:
    """Megatron's function of this name, with the class and on the ranks that the forward step expects."""
    if not every_rank_reads():
        return providers.build_gpt_datasets(samples, vp_stage, data_config=data_config)
    dataset_type, config, _ = (data_config or get_run_config().data).builder_inputs()
    return BlendedMegatronDatasetBuilder(_MASKED[dataset_type], samples, lambda: True, config).build()

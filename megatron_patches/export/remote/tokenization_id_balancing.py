"""The sentencepiece tokenizer of a model that `idbal export` wrote."""

from itertools import groupby
from typing import Any

from transformers.tokenization_utils_sentencepiece import SentencePieceBackend


class IDBalancingTokenizer(SentencePieceBackend):
    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        """Tokenise by way of the ids: an unknown piece would come back as text, which may spell `</s>`."""
        # sentencepiece takes U+2581 for a space, so `idbal prepare` wrote it as its bytes.
        parts = text.split("\u2581") if self.init_kwargs.get("spells_space_symbol") else [text]
        pieces = []
        for part in parts:
            pieces += ["<0xE2>", "<0x96>", "<0x81>", *self.sp_model.id_to_piece(self.sp_model.encode(part))]
        return pieces[3:]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """Decode pieces, and keep special tokens.

        The base class leaves byte pieces undecoded and strips white space; sentencepiece drops `</s>`.
        """
        runs = groupby(tokens, set(self.all_special_tokens).__contains__)
        return "".join("".join(run) if special else self.sp_model.decode(list(run)) for special, run in runs)

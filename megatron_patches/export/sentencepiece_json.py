"""Write the kind of sentencepiece model that `idbal prepare` trains as a tokenizer.json with the same ids.

Every tool reads that format without code of ours. transformers' converter would take U+2581 for a space.
"""

from megatron_patches.data.tokenizer import SPACE_SYMBOL, Tokenizer


def as_tokenizer_json(tokenizer: Tokenizer) -> bytes | None:
    """None for another kind: one that is not BPE, normalises its text, or has symbols of its user's."""
    import tokenizers
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
    from tokenizers import decoders, models

    proto, kinds = ModelProto.FromString(tokenizer.effective_bytes), ModelProto.SentencePiece
    # With real spaces in the tokens, U+2581 in a text falls back to its bytes, as in the prepared data.
    pieces = [(piece.piece.replace(SPACE_SYMBOL, " "), piece) for piece in proto.pieces]
    scores = {text: piece.score for text, piece in pieces if piece.type == kinds.NORMAL}
    if (
        proto.trainer_spec.model_type != TrainerSpec.BPE
        or not tokenizer.spells_space_symbol
        or proto.normalizer_spec.precompiled_charsmap
        or any(piece.type in (kinds.USER_DEFINED, kinds.UNUSED) for _, piece in pieces)
        or not set("".join(scores)) <= scores.keys()
    ):
        return None
    # sentencepiece joins the two neighbours that make the piece with the highest score, however it is split.
    splits = (
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
    )
    merges = [(left, right) for left, right in splits if left in scores and right in scores]
    vocabulary = {text: number for number, (text, _) in enumerate(pieces)}
    result = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    result.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    result.add_special_tokens([text for text, piece in pieces if piece.type == kinds.CONTROL])
    return str(result.to_str()).encode()

"""The decoders that training tools build from their settings: each part after a norm, with one switch for biases."""

from collections.abc import Iterable

from flopcast.models.parts import AnyPart, Norm
from flopcast.models.spec import Embedding, Head, Sublayer, Tower

QKV = frozenset({"q", "k", "v"})


def attention_biases(every: bool, qkv: bool) -> frozenset[str]:
    if every:
        return QKV | {"o"}
    return QKV if qkv else frozenset()


def mlp_biases(every: bool, gated: bool) -> frozenset[str]:
    return frozenset({"up", "down", *(["gate"] if gated else [])} if every else ())


def decoder(
    layers: Iterable[Iterable[AnyPart]],
    *,
    width: int,
    vocab: int | None,
    length: int | None,
    tied: bool,
    layer_norm: bool = False,
    learned_positions: bool = False,
    extra_tokens: int = 0,
) -> Tower:
    """Without `vocab`, only the tokenizer knows it."""
    norm = Norm(bias=layer_norm)
    stack = tuple(tuple(Sublayer(parts=(part,), input_norm=norm) for part in parts) for parts in layers)
    embedding = Embedding(vocab=vocab or 0, positions=(length or 1) if learned_positions else 0)
    head = Head(outputs=vocab or 0, norm=norm, tied=tied, extra_layers=stack[-1:] * extra_tokens)
    return Tower(width=width, embedding=embedding, layers=stack, head=head, max_seq_len=length)

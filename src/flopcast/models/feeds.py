"""The halves of a layer that work on each token alone: an MLP, or a mixture of them."""

from flopcast.graph import builders as nn
from flopcast.graph.core import Value
from flopcast.models.style import Layer, Style


def feed(x: Value, style: Style, layer: Layer) -> Value:
    return experts(x, style) if layer.feed == "experts" else mlp(x, style)


def mlp(x: Value, style: Style, width: str = "ffn") -> Value:
    hidden = nn.activation(nn.linear(x, f"embed -> {width}", bias=style.mlp_bias), style.activation)
    if style.gated:
        hidden = hidden * nn.linear(x, f"embed -> {width}", bias=style.mlp_bias)
    return nn.linear(hidden, f"{width} -> embed", bias=style.mlp_bias)


def experts(x: Value, style: Style) -> Value:
    scores = nn.linear(x, "embed -> route", bias=style.router_bias, precise=True)
    routed = nn.combine(mlp(nn.dispatch(x, scores), style, "expert_ffn"), like=x)
    if style.shared_expert is None:
        return routed
    shared = mlp(x, style, "shared_ffn")
    if style.shared_expert == "gated":
        shared = shared * nn.activation(nn.linear(x, "embed -> one", precise=True), "sigmoid")
    return routed + shared

"""JAX functions: flopcast trace examples/tracing/jax_model.py:attention 4x16x4kx128 4x16x4kx128 4x16x4kx128"""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P


def attention(q, k, v):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(scores), v)


def sharded_mlps():
    """Sixteen tensor-parallel MLPs on a mesh of 4 x 8, with their arguments."""

    def layer(x, weights):
        with jax.named_scope("up"):
            hidden = jax.nn.gelu(jax.lax.all_gather(x, "model", axis=1, tiled=True) @ weights["up"])
        with jax.named_scope("down"):
            return x + jax.lax.psum_scatter(hidden @ weights["down"], "model", scatter_dimension=1, tiled=True), None

    specs = {"up": P(None, None, "model"), "down": P(None, "model", None)}
    network = jax.shard_map(
        lambda weights, x: jax.lax.scan(layer, x, weights)[0],
        mesh=AbstractMesh((4, 8), ("data", "model")),
        in_specs=(specs, P("data", "model")),
        out_specs=P("data", "model"),
    )
    shapes = {"up": (16, 8192, 32768), "down": (16, 32768, 8192)}
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    return network, weights, jax.ShapeDtypeStruct((65536, 8192), jnp.bfloat16)

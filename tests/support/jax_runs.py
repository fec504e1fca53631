"""Training loops in Flax and Equinox. Each is a dict, and a step that advances it."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState


class Net(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        return flax.linen.Dense(4)(flax.linen.relu(flax.linen.Dense(8)(x)))


def _optimizer():
    return optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 9)))


def _batch(tree):
    tree["key"], key = jax.random.split(tree["key"])
    return jax.random.normal(key, (2, 4))


def linen(seed, freeze=False):
    params = Net().init(jax.random.key(seed), jnp.ones((2, 4)))
    params = flax.core.freeze(params) if freeze else params
    state = TrainState.create(apply_fn=Net().apply, params=params, tx=_optimizer())

    @jax.jit
    def advance(state, average, x):
        grads = jax.grad(lambda p: (state.apply_fn(p, x) ** 2).sum())(state.params)
        state = state.apply_gradients(grads=grads)
        return state, optax.incremental_update(state.params, average, 0.1)

    def step(tree):
        tree["state"], tree["average"] = advance(tree["state"], tree["average"], _batch(tree))

    return {"state": state, "average": params, "key": jax.random.key(seed)}, step


def frozen(seed):
    return linen(seed, freeze=True)


def in_nnx(seed):
    """The step uses the objects that it was built with, so those have to be restored in place."""
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(
        nnx.Linear(4, 8, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.5, rngs=rngs),
    )
    optimizer = nnx.Optimizer(model, _optimizer(), wrt=nnx.Param)

    def step(tree):
        x = _batch(tree)
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).sum())(model))
        tree["output"] = model(x)

    return {
        "both": (model, optimizer),
        "key": jax.random.key(seed),
        "output": jnp.ones((2, 8)),
    }, step


def equinox(seed):
    model = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(seed))
    optimizer = _optimizer()

    def step(tree):
        x, model = _batch(tree), tree["model"]
        grads = eqx.filter_grad(lambda m: (jax.vmap(m)(x) ** 2).sum())(model)
        updates, tree["moments"] = optimizer.update(
            grads, tree["moments"], eqx.filter(model, eqx.is_array)
        )
        tree["model"] = eqx.apply_updates(model, updates)

    moments = optimizer.init(eqx.filter(model, eqx.is_array))
    return {"model": model, "moments": moments, "key": jax.random.key(seed)}, step


def contents(tree):
    """Each array's dtype, shape and bytes, by its key path."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array):
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
            found[jax.tree_util.keystr(path)] = str(leaf.aval), data.tobytes()
    return found


def spread(tree):
    """Over every device, along the last dimension where that divides."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["all"])

    def place(leaf):
        leaf = jnp.asarray(leaf)
        axes = [None] * (leaf.ndim - 1) + ["all"] if leaf.ndim else []
        return jax.device_put(leaf, jax.NamedSharding(mesh, jax.P(*axes)))

    return jax.tree.map(place, tree)

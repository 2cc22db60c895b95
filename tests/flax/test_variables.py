"""Variables that `make_attention_fn` is given are trained, or refused. The reference is the dense formula."""

import copy
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from jax_fmha import from_state_dict, to_state_dict
from jax_fmha.flax import make_attention_fn
from tests.support.compare import assert_close

pytestmark = pytest.mark.usefixtures("float32_matmuls")

LENGTH, HEADS, WIDTH = 6, 2, 16
X, WEIGHTS = np.random.default_rng(0).standard_normal((2, 2, LENGTH, WIDTH), np.float32)
TABLE = np.random.default_rng(1).standard_normal((HEADS, LENGTH), np.float32)
POSITIONS = np.arange(LENGTH)


def close(actual, expected):
    assert np.abs(expected).max() > 1e-2
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def dense(query, key, value, *, scale=8**-0.5, bias=0.0, alibi_slopes=None, sinks=None, mask=True):
    scores = jnp.einsum("btnh,bsnh->bnts", query, key) * scale + bias
    if alibi_slopes is not None:
        scores -= jnp.asarray(alibi_slopes)[:, None, None] * np.abs(POSITIONS[:, None] - POSITIONS)
    sinks = jnp.full(HEADS, -np.inf) if sinks is None else sinks
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(mask, scores, -np.inf), column], -1))[..., :-1]
    return jnp.einsum("bnts,bsnh->btnh", weights, value)


def layer_with(attention_fn):
    return nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, attention_fn=attention_fn, rngs=nnx.Rngs(0))


def dense_loss(**options):
    return (layer_with(lambda *operands, **_: dense(*operands, **options))(X) * WEIGHTS).sum()


@jax.jit
@jax.value_and_grad
def expected_for(table):
    return dense_loss(bias=table[:, None, :])


class Model(nnx.Module):
    def __init__(self, build, value=TABLE):
        self.table = nnx.Param(jnp.asarray(value))
        self.unread = nnx.Param(jnp.ones(3))
        self.attention = layer_with(build(self))

    def __call__(self):
        return (self.attention(X) * WEIGHTS).sum()

    def method(self, score, b, h, p, j):
        return score + self.through_property[h, j]

    @property
    def through_property(self):
        return self.table[...]


def loss(model):
    return model()


def gradient_of(model, variable, gradients):
    (path,) = (path for path, x in nnx.to_flat_state(nnx.state(model)) if x is variable)
    return dict(nnx.to_flat_state(gradients))[path][...]


def assert_trained(model, variable=None, expected=expected_for):
    variable = model.table if variable is None else variable
    variable[...] *= 0.5  # Not the value that it was made with.
    value, gradients = nnx.jit(nnx.value_and_grad(loss))(model)
    jax.tree.map(close, (value, gradient_of(model, variable, gradients)), expected(variable[...]))


def add(table, score, b, h, p, j):
    return score + table[h, j]


def closure(table):
    return lambda score, b, h, p, j: score + table[h, j]


def through_self(self):
    return lambda score, b, h, p, j: score + self.table[h, j]


def with_global(table):
    def score_mod(score, b, h, p, j):
        return score + TABLE[h, j]

    return types.FunctionType(score_mod.__code__, {"TABLE": table})


def recursive(table):
    def score_mod(score, b, h, p, j, depth=1):
        return score_mod(score, b, h, p, j, depth - 1) if depth else score + table[h, j]

    return score_mod


def with_custom_jvp(table):
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda primals, tangents: (*primals, *tangents))
    return lambda score, b, h, p, j: score + same(table[h, j])


class Bias(nnx.Module):
    def __init__(self, table):
        self.table = table

    def __call__(self, score, b, h, p, j):
        return score + self.table[h, j]


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    tables: dict

    def __call__(self, score, b, h, p, j):
        return score + self.tables["all"][0][h, j]


SCORE_MODS = {
    "closure": lambda self: closure(self.table),
    "self": through_self,
    "method": lambda self: self.method,
    "partial": lambda self: functools.partial(add, self.table),
    "pytree partial": lambda self: jax.tree_util.Partial(add, self.table),
    "default": lambda self: lambda *cell, table=self.table: add(table, *cell),
    "global": lambda self: with_global(self.table),
    "recursive": lambda self: recursive(self.table),
    "module": lambda self: Bias(self.table),
    "object": lambda self: Slotted({"all": [self.table]}),
    "jit": lambda self: jax.jit(through_self(self)),
    "checkpoint": lambda self: jax.checkpoint(closure(self.table)),
    "custom_jvp": lambda self: with_custom_jvp(self.table),
}


def reading_self(self, **options):
    return make_attention_fn(score_mod=through_self(self), **options)


def as_bias(self):
    return make_attention_fn(bias=self.table)


@pytest.mark.parametrize("form", SCORE_MODS)
@pytest.mark.slow_except("closure", "self", "module")
def test_score_mod_trains_what_it_reads(form):
    assert_trained(Model(lambda self: make_attention_fn(score_mod=SCORE_MODS[form](self))))


@pytest.mark.slow
def test_score_mod_on_each_back_end(implementation):
    implementation = implementation.replace("ampere", "fma")  # For float32.
    assert_trained(Model(functools.partial(reading_self, implementation=implementation)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("sinks", TABLE[:, 0]), ("alibi_slopes", TABLE[:, 0]), ("bias", TABLE[:, None]), ("scale", 0.7)],
)
@pytest.mark.slow_except("xla")
def test_array_options_are_trained(name, value, implementation):
    implementation = implementation.replace("ampere", "fma")
    model = Model(lambda self: make_attention_fn(**{name: self.table}, implementation=implementation), value)
    assert_trained(model, expected=jax.jit(jax.value_and_grad(lambda x: dense_loss(**{name: x}))))


def test_variable_in_a_tuple_is_trained():
    model = Model(lambda self: make_attention_fn(alibi_slopes=(self.table, 0.25)), 0.5)
    assert_trained(model, expected=jax.value_and_grad(lambda x: dense_loss(alibi_slopes=(x, 0.25))))


@pytest.mark.parametrize("form", ["segment_ids", "mask_mod"])
def test_masks_read_the_current_values(form):
    ids = nnx.Variable(jnp.zeros(LENGTH, int))
    option = {"segment_ids": (ids, ids), "mask_mod": lambda b, h, p, j: ids[p] == ids[j]}[form]
    model, run = Model(lambda self: make_attention_fn(**{form: option})), nnx.jit(loss)
    close(run(model), dense_loss())
    ids[...] = jnp.asarray(POSITIONS // 4)
    close(run(model), dense_loss(mask=POSITIONS[:, None] // 4 == POSITIONS // 4))


BUILDS = pytest.mark.parametrize(
    ("build", "value"), [(reading_self, TABLE), (as_bias, TABLE[:, None])], ids=["score_mod", "array"]
)


def expected_of(variable):
    value, gradient = expected_for(variable[...].reshape(TABLE.shape))
    return value, gradient.reshape(variable.shape)


@BUILDS
def test_optimizer_steps_are_seen_with_one_trace(build, value):
    model, traces = Model(build, value), []
    is_table = nnx.PathContains("table")
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=is_table)

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        found, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, is_table))(model)
        optimizer.update(model, gradients)
        return found

    for _ in range(3):
        before, (expected, gradient) = model.table[...], expected_of(model.table)
        close(step(model, optimizer), expected)
        close(model.table[...], before - 0.1 * gradient)
    assert len(traces) == 1


@BUILDS
def test_split_and_merge(build, value):
    model = Model(build, value)
    graph, state = nnx.split(model)
    found, gradients = jax.jit(jax.value_and_grad(lambda state: nnx.merge(graph, state)()))(state)
    jax.tree.map(close, (found, gradient_of(model, model.table, gradients)), expected_of(model.table))


@BUILDS
@pytest.mark.parametrize("copied", [nnx.clone, copy.deepcopy])
def test_a_copy_reads_its_own_variables(build, value, copied):
    model = Model(build, value)
    other = copied(model)
    other.table[...] *= 2
    close([model(), other()], [expected_of(x.table)[0] for x in (model, other)])


@BUILDS
def test_abstract_model_is_restored_under_the_models_own_names(build, value):
    model = nnx.eval_shape(lambda: Model(build, value))
    nnx.update(model, nnx.state(Model(lambda self: make_attention_fn(), 2 * value)))
    close(nnx.jit(loss)(model), expected_for(2 * TABLE)[0])


@BUILDS
def test_stacked_layers_have_their_own(build, value):
    stack = nnx.vmap(lambda value: Model(build, value))(np.stack([value, -value]))
    gradients = nnx.jit(nnx.grad(lambda stack: nnx.vmap(loss)(stack).sum()))(stack)
    found = gradient_of(stack, stack.table, gradients).reshape(2, *TABLE.shape)
    close(found, np.stack([expected_for(x)[1] for x in (TABLE, -TABLE)]))


@pytest.mark.parametrize("option", ["bias", "score_mod"])
def test_layer_as_a_pytree(option):
    given = (
        nnx.Param(jnp.asarray(TABLE[:, None])) if option == "bias" else Bias(nnx.Param(jnp.asarray(TABLE)))
    )
    layer = layer_with(make_attention_fn(**{option: given}))
    gradients = jax.jit(jax.grad(lambda layer: (layer(X) * WEIGHTS).sum()))(layer)
    (found,) = jax.tree.leaves(gradients.attention_fn)
    close(found.reshape(TABLE.shape), expected_for(TABLE)[1])


@BUILDS
def test_variable_that_holds_a_reference(build, value):
    with nnx.var_defaults(ref=True):
        model = Model(build, value)
    model.table[...] *= 2
    close(nnx.jit(loss)(model), expected_for(2 * TABLE)[0])


@BUILDS
@pytest.mark.parametrize("route", ["replace", "merge", "state dict"])
def test_state_has_only_the_models_own_paths(build, value, route):
    saved = nnx.state(Model(lambda self: make_attention_fn(), 2 * value))
    graph, state = nnx.split(nnx.eval_shape(lambda: Model(build, value)))
    if route == "replace":
        nnx.replace_by_pure_dict(state, nnx.to_pure_dict(saved))
    else:
        state = (
            nnx.to_pure_dict(saved) if route == "merge" else from_state_dict(to_state_dict(saved), like=state)
        )
    close(nnx.merge(graph, state)(), expected_for(2 * TABLE)[0])


@BUILDS
def test_model_as_a_pytree(build, value):
    gradients = jax.jit(jax.grad(loss))(Model(build, value))
    close(gradients.table[...].reshape(TABLE.shape), expected_for(TABLE)[1])


def test_only_named_attributes_are_followed():
    class Vocabulary(dict):
        def __iter__(self):
            raise AssertionError

    config = types.SimpleNamespace(keys=4, vocabulary=Vocabulary(a=1), unread=nnx.Param(1.0))
    function = make_attention_fn(mask_mod=lambda b, h, p, j: j < config.keys)
    assert not isinstance(function, nnx.Module)
    close(Model(lambda self: function)(), dense_loss(mask=POSITIONS < 4))


def test_variable_may_be_read_concretely():
    model = Model(
        lambda self: make_attention_fn(mask_mod=lambda b, h, p, j: j < int(self.keys.get_value()[0]))
    )
    model.keys = nnx.Variable(np.int32([4]))
    close(model(), dense_loss(mask=POSITIONS < 4))


def test_attribute_that_is_no_variable_may_be_set_later():
    model = Model(lambda self: make_attention_fn(mask_mod=lambda b, h, p, j: j < self.keys))
    model.keys = 4
    close(jax.jit(loss)(model), dense_loss(mask=POSITIONS < 4))


def test_variable_may_be_set_later():
    model = Model(lambda self: make_attention_fn(score_mod=lambda *cell: add(self.later, *cell)))
    model.later = nnx.Param(jnp.asarray(TABLE))
    assert_trained(model, model.later)


@BUILDS
@pytest.mark.parametrize("made", [lambda f: f(), lambda f: nnx.clone(f()), lambda f: nnx.jit(f)()])
def test_variable_may_be_replaced(build, value, made):
    model = made(lambda: Model(build, -value))
    model.table = nnx.Param(jnp.asarray(value))
    close(model(), expected_for(TABLE)[0])
    assert_trained(model, expected=expected_of)


def test_variable_of_no_constructor_that_is_set_later_is_refused():
    holder = types.SimpleNamespace()
    model = Model(lambda self: make_attention_fn(score_mod=lambda *cell: add(holder.later, *cell)))
    holder.later = nnx.Param(jnp.asarray(TABLE))
    with pytest.raises(ValueError, match=r"holder\.later.*after the variable is set"):
        nnx.grad(loss)(model)


@pytest.mark.parametrize("form", SCORE_MODS)
@pytest.mark.slow_except("closure")
def test_variable_of_no_constructor_belongs_to_the_layer(form):
    holder = Model(lambda self: None)
    function = make_attention_fn(score_mod=SCORE_MODS[form](holder))
    assert len(nnx.state(function)) == 1
    assert_trained(Model(lambda self: function), holder.table)


def through(layer):
    return (layer(X) * WEIGHTS).sum()


def test_layer_of_the_right_copy_is_called_from_outside():
    model = Model(reading_self)
    other = nnx.clone(model)
    other.table[...] *= 2
    close(
        [through(model.attention), through(other.attention)],
        [expected_of(x.table)[0] for x in (model, other)],
    )
    close(nnx.jit(nnx.grad(lambda x: through(x.attention)))(other)["table"][...], expected_of(other.table)[1])


def test_model_transforms_its_layer():
    class Remat(Model):
        def __call__(self):
            return nnx.remat(lambda layer: through(layer))(self.attention)

    model = Remat(reading_self)
    model()
    assert_trained(model)


def test_scanned_layers_share_their_models_variable():
    class Stack(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jnp.asarray(TABLE))
            self.layers = nnx.vmap(lambda _: layer_with(reading_self(self)))(np.arange(2))

        def __call__(self):
            return nnx.scan(lambda layer: through(layer), in_axes=0, out_axes=0)(self.layers).mean()

    assert_trained(Stack())


def test_layer_without_its_model_is_refused():
    kept = nnx.remat(through)

    class Remat(Model):
        def __call__(self):
            return kept(self.attention)

    model = Remat(reading_self)
    for run in (loss, lambda x: nnx.jit(through)(x.attention), lambda x: through(nnx.clone(x).attention)):
        with pytest.raises(ValueError, match="transform the whole Remat"):
            run(model)


def test_layer_without_its_model_reads_what_is_no_variable():
    model = Model(lambda self: make_attention_fn(mask_mod=lambda b, h, p, j: j < self.keys))
    model.keys = 4
    close(nnx.jit(through)(model.attention), dense_loss(mask=POSITIONS < 4))


class OwnLayer(nnx.Module):
    def __init__(self, is_owner=True):
        sinks = nnx.Param(jnp.asarray(TABLE[:, 0]))
        if is_owner:
            self.sinks = sinks
        self.attend = functools.partial(make_attention_fn(sinks=sinks), dtype=jnp.float32)

    def __call__(self, x):
        return self.attend(x, x, x)


@pytest.mark.parametrize("call", [lambda layer, x: layer(x), lambda layer, x: layer.attend(x, x, x)])
def test_without_a_layer_of_flax(call):
    x = X.reshape(2, LENGTH, HEADS, -1)
    gradient = nnx.jit(nnx.grad(lambda layer: call(layer, x).sum()))
    close(gradient(OwnLayer())["sinks"][...], jax.grad(lambda s: dense(x, x, x, sinks=s).sum())(TABLE[:, 0]))
    with pytest.raises(ValueError, match="would not be trained"):
        gradient(OwnLayer(is_owner=False))


def wrapped(function):
    return lambda *operands, **options: function(*operands, **options)


@pytest.mark.parametrize("wrap", [wrapped, functools.partial])
def test_function_may_be_wrapped(wrap):
    assert_trained(Model(lambda self: wrap(reading_self(self))))


def test_wrapper_may_read_what_is_no_variable():
    def build(self):
        self.attend = reading_self(self)
        return lambda *args, **kwargs: self.attend(*args, **kwargs)

    assert_trained(Model(build))


HIDDEN = {
    "variable of no module": lambda self: wrapped(make_attention_fn(bias=nnx.Param(TABLE[:, None]))),
    "made in a closure": lambda self: lambda *args, **kwargs: reading_self(self)(*args, **kwargs),
    "read in a closure": lambda self: lambda *args, **_: make_attention_fn(bias=self.table[:, None])(*args),
    "read for the call": lambda self: lambda *args, **_: make_attention_fn()(*args, bias=self.table[:, None]),
}


@pytest.mark.parametrize("form", HIDDEN)
@pytest.mark.parametrize("run", [nnx.grad(loss), lambda model: nnx.clone(model)()], ids=["grad", "clone"])
def test_variables_that_a_function_hides_from_nnx_are_refused(form, run):
    model = Model(HIDDEN[form])
    if "module" not in form:
        close(model(), expected_for(TABLE)[0])
    with pytest.raises(ValueError, match=r"wrap it in an nnx\.Module"):
        run(model)


def test_wrapper_that_is_a_module():
    class Wrapper(nnx.Module):
        def __init__(self, function):
            self.function = function

        def __call__(self, *args, **kwargs):
            return self.function(*args, **kwargs)

    assert_trained(Model(lambda self: Wrapper(reading_self(self))))


def test_wrapper_that_is_made_in_each_call():
    class EachCall(Model):
        def __call__(self):
            attention = nnx.clone(self.attention)
            attention.attention_fn = wrapped(reading_self(self))
            return (attention(X) * WEIGHTS).sum()

    assert_trained(EachCall(lambda self: None))


class LinenModel(linen.Module):
    options: object
    lift: object

    @linen.compact
    def __call__(self):
        table = self.param("table", lambda _: jnp.asarray(TABLE))
        function = self.options(self, table)
        layer = self.lift(linen.MultiHeadDotProductAttention)(HEADS, attention_fn=function, name="attention")
        return (layer(X, mask=np.tri(LENGTH)[None, None]) * WEIGHTS).sum()


LINEN_FORMS = {
    "array": lambda self, table: make_attention_fn(bias=table[:, None]),
    "closure": lambda self, table: make_attention_fn(score_mod=closure(table)),
    "self": lambda self, table: make_attention_fn(
        score_mod=lambda *cell: add(self.get_variable("params", "table"), *cell)
    ),
}


@pytest.mark.parametrize("form", LINEN_FORMS)
@pytest.mark.parametrize("lift", [lambda x: x, linen.remat, linen.jit], ids=["plain", "remat", "jit"])
@pytest.mark.slow_except("plain")
def test_linen_parameters_are_trained(form, lift):
    def reference(self, table):
        return lambda query, key, value, mask: dense(query, key, value, bias=table[:, None], mask=mask)

    ours, theirs = LinenModel(LINEN_FORMS[form], lift), LinenModel(reference, lambda x: x)
    variables = theirs.init(jax.random.key(0))
    for factor in (1, 2):
        variables["params"]["table"] *= factor
        close(*(jax.grad(x.apply)(variables)["params"]["table"] for x in (ours, theirs)))


def test_linen_module_as_score_mod_is_trained():
    class Table(linen.Module):
        @linen.compact
        def __call__(self, *cell):
            return add(self.param("table", lambda _: jnp.asarray(TABLE) + 0), *cell)

    ours = LinenModel(lambda self, table: make_attention_fn(score_mod=Table(name="mod")), lambda x: x)
    theirs = LinenModel(LINEN_FORMS["array"], lambda x: x)
    found, expected = (jax.grad(x.apply)(x.init(jax.random.key(0)))["params"] for x in (ours, theirs))
    close(found["mod"]["table"], expected["table"])


def test_nnx_variable_inside_a_linen_layer_is_refused():
    function = make_attention_fn(sinks=nnx.Param(jnp.zeros(HEADS)))
    with pytest.raises(ValueError, match="linen layer"):
        LinenModel(lambda self, table: function, lambda x: x).init(jax.random.key(0))

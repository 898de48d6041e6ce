"""The operators of onnxruntime-genai's exports, in graphs of the form that it writes, against onnxruntime."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import grt
from grt.errors import InputError
from grt.model import Model
from support.layers import examples, real
from support.networks import OnEngine, assert_matches_oracle, assert_same_outputs, compiled, oracle
from support.ranges import RangedModel, Varying, ranged_node

HEADS, GROUPS, SIZE = 4, 2, 32
OUTPUTS = ("y", "present_key", "present_value")
STATE = {"present_key": "past_key", "present_value": "past_value"}
RANGES = {"new": range(1, 13), "total": range(1, 13)}
OPTIONAL = {9: "position_ids", 10: "bias", 11: "sink", 12: "k_scale", 14: "q_norm", 15: "k_norm"}


def layer(*optional, packed=True, dtype=np.float32, pairs=SIZE // 2, layers=1, **attributes):
    """Attention whose lengths come from a mask. Each further layer repeats the first."""
    widths = {"q": HEADS + 2 * GROUPS} if packed else {"q": HEADS, "k": GROUPS, "v": GROUPS}
    angles = real(16, pairs)
    extras = {
        "position_ids": Varying("batch", "new", dtype=np.int64, fill=lambda shape, _: real(*shape) ** 2 % 3),
        "bias": Varying(1, HEADS, "new", "total", dtype=dtype),
        "sink": real(HEADS, dtype=dtype),
        "k_scale": np.ones(1, np.float32),
        "q_norm": real(SIZE),
        "k_norm": real(SIZE, seed=1),
    }
    tensors = {
        **{name: Varying("batch", "new", count * SIZE, dtype=dtype) for name, count in widths.items()},
        **{name: Varying("batch", GROUPS, "past", SIZE, dtype=dtype) for name in STATE.values()},
        "mask": Varying("batch", "total", dtype=np.int64, fill=lambda *_: 1),
        "cos": np.cos(angles).astype(dtype),
        "sin": np.sin(angles).astype(dtype),
        "axes": np.array([1]),
        "one": np.array(1),
        **{name: extras[name] for name in optional},
    }
    inputs = [*(name * (name in widths) for name in "qkv"), *STATE.values(), "last", "length", "cos", "sin"]
    inputs += [OPTIONAL[n] if OPTIONAL.get(n) in optional else "" for n in range(9, 16)]
    settings = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1} | attributes
    outputs = [[name + "'" * number for name in OUTPUTS] for number in range(layers)]
    nodes = [
        helper.make_node("ReduceSum", ["mask", "axes"], ["counts"], keepdims=0),
        helper.make_node("Sub", ["counts", "one"], ["last64"]),
        helper.make_node("Cast", ["last64"], ["last"], to=onnx.TensorProto.INT32),
        helper.make_node("Shape", ["mask"], ["shape"]),
        helper.make_node("Gather", ["shape", "one"], ["length64"]),
        helper.make_node("Cast", ["length64"], ["length"], to=onnx.TensorProto.INT32),
        *(
            helper.make_node("GroupQueryAttention", inputs, names, domain="com.microsoft", **settings)
            for names in outputs
        ),
    ]
    return RangedModel(nodes, tensors, [name for names in outputs for name in names])


def what_counts(outputs, feeds):
    """Zeroes what onnxruntime leaves unspecified: the results of padding, and the cache past a sequence."""
    kept = {name: array.copy() for name, array in outputs.items()}
    for item, length in enumerate(feeds["mask"].sum(1)):
        for name, array in kept.items():
            array[item][(slice(length, None),) if name == "y" else (slice(None), slice(length, None))] = 0
    return kept


def check(running, model, feeds, tolerance=1e-4):
    have, want = running.run(feeds), oracle(model.model, feeds)
    assert_same_outputs(what_counts(have, feeds), what_counts(want, feeds), tolerance)


def fixed(model, feeds):
    return Model.load(model.model).split(shapes={name: array.shape for name, array in feeds.items()})


STEPS = {
    "prompt": ({"batch": 1, "new": 5, "past": 0, "total": 5}, [5]),
    "padded prompts": ({"batch": 3, "new": 5, "past": 0, "total": 5}, [2, 5, 4]),
    "token": ({"batch": 1, "new": 1, "past": 6, "total": 7}, [7]),
    "tokens of a batch": ({"batch": 3, "new": 1, "past": 6, "total": 7}, [3, 7, 5]),
    "later prompt": ({"batch": 1, "new": 3, "past": 4, "total": 7}, [7]),
    "prompt in a buffer": ({"batch": 2, "new": 4, "past": 12, "total": 4}, [4, 3]),
    "token in a buffer": ({"batch": 2, "new": 1, "past": 12, "total": 6}, [4, 6]),
    "token under a long mask": ({"batch": 1, "new": 1, "past": 12, "total": 12}, [5]),
}


def feeds_of(model, step):
    sizes, lengths = STEPS[step]
    mask = np.arange(sizes["total"]) < np.array(lengths)[:, None]
    return model.feeds(**sizes) | {"mask": mask.astype(np.int64)}


@examples(40)
@given(st.sampled_from(list(STEPS)), st.data())
def test_random_options(step, data):
    def some(options):
        return [option for option in options if data.draw(st.integers(0, 3)) == 3]

    options = {"local_window_size": 3, "rotary_interleaved": 1, "scale": 0.3, "softcap": 1.5, "packed": False}
    options |= {"smooth_softmax": 1, "pairs": 8, "do_rotary": 0, "dtype": np.float16}
    chosen = dict(some(options.items()))
    model = layer(*some(("position_ids", "bias", "sink")), **chosen)
    feeds = feeds_of(model, step)
    check(OnEngine(fixed(model, feeds)), model, feeds, 5e-3 if "dtype" in chosen else 1e-4)


@pytest.mark.parametrize(
    "model",
    [layer(local_window_size=4), layer("bias", "sink", "position_ids", softcap=2.0), layer(causal=0)],
    ids=["spans", "scores", "not causal"],
)
def test_one_split_serves_every_size(model):
    dims = RANGES | {"batch": range(1, 4), "past": range(13)}
    running = OnEngine(Model.load(model.model).split(dims=dims))
    for step in STEPS:
        check(running, model, feeds_of(model, step))


@pytest.mark.parametrize(("batch", "room", "options"), [(1, 3, {}), (1, 5, {"softcap": 2.0}), (2, 4, {})])
def test_a_cache_that_evicts(batch, room, options):
    """The second sequence falls a token behind. Only as many rows as the window has are sure to count."""
    model = layer(sliding_window_cache=1, local_window_size=3, **options)
    running = OnEngine(Model.load(model.model).split(dims=RANGES | {"batch": batch, "past": range(3, 6)}))
    mask = np.array([[1] * 6] * batch)
    feeds = model.feeds(batch=batch, new=6, past=room, total=6) | {"mask": mask}
    for new in (1, 1, 2, 1, 1) if batch == 1 else (1,) * 5:
        have, want = running.run(feeds), oracle(model.model, feeds)
        assert_same_outputs(
            *({n: x if n == "y" else x[:, :, :3] for n, x in o.items()} for o in (have, want))
        )
        mask = np.pad(mask, ((0, 0), (0, new)), constant_values=1)
        mask[1:, 0] = 0
        feeds = {target: have[source] for source, target in STATE.items()}
        feeds |= {"q": real(batch, new, 8 * SIZE, seed=mask.size), "mask": mask}


def test_normalised_queries_and_keys():
    model, plain = layer("q_norm", "k_norm", packed=False), layer(packed=False)
    feeds = feeds_of(model, "later prompt")
    normalised = dict(feeds)
    for seed, name in enumerate("qk"):
        x = feeds[name].reshape(1, 3, -1, SIZE)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * real(SIZE, seed=seed)
        normalised[name] = x.reshape(feeds[name].shape)
    assert_same_outputs(OnEngine(fixed(model, feeds)).run(feeds), oracle(plain.model, normalised))


def test_a_buffer_is_updated_in_place_and_layers_share_their_positions():
    one, two = (
        compiled(Model.load(layer(layers=count).model).split(dims=RANGES | {"batch": 1, "past": 12}))
        for count in (1, 2)
    )
    assert {cache.place for cache in one.outputs[1:]} <= {tensor.place for tensor in one.inputs}
    assert len(two.jobs) - len(one.jobs) <= 6


def test_a_session_keeps_a_growing_cache_and_then_a_buffer(served, monkeypatch):
    """The second session may use the first one's recording, and its zeros must still fill the buffer."""
    device, url = served
    monkeypatch.setenv("GRT_HOME", str(device.home))
    model = layer()
    for past in (range(13), 12):
        dims = RANGES | {"batch": 1, "past": past}
        with grt.Session(model.model.SerializeToString(), server=url, state=STATE, dims=dims) as session:
            cache, total = dict.fromkeys(STATE.values(), np.zeros((1, GROUPS, 0, SIZE), np.float32)), 0
            for new in (5, 1, 1, 3, 1):
                total += new
                feeds = {"q": real(1, new, 8 * SIZE, seed=total), "mask": np.ones((1, total), np.int64)}
                want = oracle(model.model, feeds | cache)
                cache = {target: want[source] for source, target in STATE.items()}
                assert_same_outputs({"y": session.run(None, feeds)[0]}, {"y": want["y"]})


@pytest.mark.parametrize("ones", [0, 7], ids=["empty", "more than the cache holds"])
def test_an_impossible_length_is_flagged(ones):
    model = layer(do_rotary=0)
    feeds = model.feeds(batch=2, new=1, past=4, total=7)
    feeds["mask"][0, ones:] = feeds["mask"][1, 5:] = 0
    with pytest.raises(IndexError):
        OnEngine(fixed(model, feeds)).run(feeds)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (layer("k_scale"), "k_scale is not supported"),
        (layer(sliding_window_cache=1), "sliding_window_cache needs"),
        (layer(sliding_window_cache=1, local_window_size=7), "room for the window of 7"),
        (layer(k_quant_type="PER_TENSOR"), "k_quant_type"),
        (layer(kv_num_heads=3), "cannot share"),
        (layer(num_heads=2), "cannot be divided"),
        (layer(local_window_size=0), "local_window_size must be"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(InputError, match=message):
        fixed(model, feeds_of(model, "token"))


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 16), [[4, 0, 1], [2, 2, 5]], {}),
        ((2, 3, 32), [2], {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((2, 5, 3, 8), [1], {"interleaved": 1}),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    given = Varying(*np.shape(positions), dtype=np.int64, fill=lambda *_: positions)
    tables = real(6, 4), real(6, 4, seed=1)
    model = ranged_node("com.microsoft.RotaryEmbedding", Varying(*shape), given, *tables, **attributes)
    assert_matches_oracle(model.model, model.feeds())


def table(bits, zeros=False, dtype=np.float32):
    """One of 21 rows of 128 weights, in blocks of 64."""
    random = np.random.default_rng(bits)
    codes = random.integers(0, 256, (21, 16 * bits), np.uint8)
    points = random.integers(0, 256, (21, -(-2 * bits // 8)), np.uint8)
    indices = Varying(2, 3, dtype=np.int64, fill=lambda *_: [[0, 20, 7], [-1, 16, 3]])
    return codes, indices, real(21, 2, dtype=dtype), *[points][:zeros]


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("zeros", "dtype"), [(False, np.float32), (True, np.float16)])
def test_quantised_embeddings(bits, zeros, dtype):
    model = ranged_node(
        "com.microsoft.GatherBlockQuantized", *table(bits, zeros, dtype), bits=bits, block_size=64
    )
    assert_matches_oracle(model.model, model.feeds())


def test_embeddings_that_are_tied_to_the_head_are_stored_once():
    codes, indices, scales = table(4)
    settings = {"domain": "com.microsoft", "bits": 4, "block_size": 64}
    nodes = [
        helper.make_node("Reshape", ["codes", "shape"], ["rows"]),
        helper.make_node("GatherBlockQuantized", ["rows", "indices", "scales"], ["x"], **settings),
        helper.make_node("MatMulNBits", ["x", "codes", "scales"], ["y"], K=128, N=21, **settings),
    ]
    tensors = {"codes": codes.reshape(21, 2, 32), "shape": np.array([21, 64]), "indices": indices}
    model = RangedModel(nodes, tensors | {"scales": scales})
    split = assert_matches_oracle(model.model, model.feeds())
    assert [weight.dtype for weight in split.weights()].count(np.uint8) == 1


@pytest.mark.parametrize("attributes", [{"block_size": 16}, {"block_size": 64, "gather_axis": 1}])
def test_other_tables_are_refused_with_a_way_out(attributes):
    model = ranged_node("com.microsoft.GatherBlockQuantized", *table(4), **attributes)
    with pytest.raises(InputError, match="left in floats"):
        Model.load(model.model).split()

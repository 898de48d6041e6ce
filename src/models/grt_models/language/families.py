"""What differs between the families: embeddings, normalisation, projections and positions."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from grt_models.language.activations import ACTIVATIONS
from grt_models.language.checkpoint import Checkpoint
from grt_models.language.rope import Rope
from grt_models.language.settings import ModelSettings, UnsupportedModel
from grt_models.language.tensors import BLOCK_TYPES
from grt_models.language.weights import Matrix
from grt_models.onnx_writer import OnnxWriter

# From queries, keys and values [tokens, heads, size] to [tokens, width]. The number of tokens varies.
Attend = Callable[[str, str, str], str]

# What would change the arithmetic and is not built, each with the value at which it does nothing.
_NOT_BUILT: dict[str, object] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "configuration_files": [],
    "is_causal": True,
    "is_encoder_decoder": False,
    "kv_sharing_modes": None,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": None,
}
_HEAD = "lm_head.weight"


class Family(ABC):
    """Making one checks config.json and needs no weights. `load` comes before any of the graph is written."""

    layers: int
    width: int
    heads: int
    kept_heads: int  # of keys and values
    head_size: int
    longest: int
    words: int  # the size of the vocabulary
    quantised = False  # whether any weight is quantised in blocks

    _embedding: str
    _tied_by_default: bool

    def __init__(self, config: ModelSettings) -> None:
        config.require(_NOT_BUILT)
        self._config = config

    def load(self, graph: OnnxWriter, checkpoint: Checkpoint, context: int) -> None:
        self._g, self._checkpoint, self._context = graph, checkpoint, context
        self._head = _HEAD
        self._matrices: dict[str, Matrix] = {}
        # As in transformers, either of two tied weights stands for both, and two that differ are not tied.
        if self._config.get("tie_word_embeddings", self._tied_by_default):
            if not checkpoint.find(_HEAD):
                self._head = self._embedding
            elif not checkpoint.find(self._embedding):
                self._embedding = _HEAD
            elif checkpoint.tensor(_HEAD).equals(checkpoint.tensor(self._embedding)):
                self._head = self._embedding
        self.quantised = checkpoint.tensor(self._head).type in BLOCK_TYPES
        self.words = checkpoint.tensor(self._head).shape[0]
        for name, shape in self._shapes().items():
            if (found := checkpoint.tensor(name).shape) != shape:
                raise UnsupportedModel(
                    f"{name} has the shape {list(found)}, but config.json implies {list(shape)}; "
                    "get a fresh copy"
                )

    def attention_scale(self, number: int) -> float:
        return float(self.head_size**-0.5)

    def window(self, number: int) -> int | None:
        """Returns how many of the latest tokens each one sees in a layer, with itself, or None for all."""
        return None

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights that show whether config.json describes this checkpoint."""
        return dict.fromkeys((self._embedding, self._head), (self.words, self.width))

    @abstractmethod
    def embed(self, tokens: str, positions: str) -> str: ...

    @abstractmethod
    def layer(self, number: int, x: str, attend: Attend) -> str: ...

    @abstractmethod
    def logits(self, x: str) -> str: ...

    def _weight(self, name: str) -> str:
        tensor = self._checkpoint.tensor(name)
        return self._g.stored(name, tensor.shape, np.float32, tensor.floats)

    def _matrix(self, name: str, by_rows: bool = True, bias: str | None = None) -> Matrix:
        if name not in self._matrices:
            tensor = self._checkpoint.tensor(name)
            self._matrices[name] = Matrix(self._g, name, tensor if by_rows else tensor.transposed(), bias)
        return self._matrices[name]

    def _linear(self, x: str, name: str, by_rows: bool, biased: bool = True) -> str:
        bias = self._weight(f"{name}.bias") if biased and self._checkpoint.find(f"{name}.bias") else None
        return self._matrix(f"{name}.weight", by_rows, bias).product(x)

    def _by_heads(self, x: str) -> str:
        return self._g("Reshape", x, [0, -1, self.head_size])

    def _output_layer(self, x: str) -> str:
        return self._matrix(self._head).product(x)


class Gpt2(Family):
    _embedding, _tied_by_default = "wte.weight", True

    def __init__(self, config: ModelSettings) -> None:
        super().__init__(config)
        # transformers takes the other families' names too, and prefers them.
        self.layers = config.integer("num_hidden_layers", config.integer("n_layer", 12))
        self.width = config.integer("hidden_size", config.integer("n_embd", 768))
        self.heads = self.kept_heads = config.integer("num_attention_heads", config.integer("n_head", 12))
        self.longest = config.integer("max_position_embeddings", config.integer("n_positions", 1024))
        self.head_size, spare = divmod(self.width, self.heads)
        if spare:
            raise config.invalid("n_head", "a divisor of n_embd")
        self._activation = ACTIVATIONS[config.choice("activation_function", "gelu_new", ACTIVATIONS)]
        self._epsilon = config.positive("layer_norm_epsilon", 1e-5)

    def load(self, graph: OnnxWriter, checkpoint: Checkpoint, context: int) -> None:
        super().load(graph, checkpoint, context)
        self.longest = min(self.longest, checkpoint.tensor("wpe.weight").shape[0])

    def attention_scale(self, number: int) -> float:
        scale = super().attention_scale(number) if self._config.get("scale_attn_weights", True) else 1.0
        return scale / (number + 1) if self._config.get("scale_attn_by_inverse_layer_idx") else scale

    def _least_mlp_rows(self) -> int:
        return 2 * self._config.integer("n_inner", 4 * self.width)

    def embed(self, tokens: str, positions: str) -> str:
        g = self._g
        return g(
            "Add",
            self._matrix(self._embedding).look_up(tokens),
            self._matrix("wpe.weight").look_up(positions),
        )

    def layer(self, number: int, x: str, attend: Attend) -> str:
        g, name, width = self._g, f"h.{number}", self.width
        mixed = self._linear(self._norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn", False)
        queries, keys, values = [
            self._by_heads(g("Slice", mixed, [start], [start + width], [1]))
            for start in (0, width, 2 * width)
        ]
        x = g("Add", x, self._linear(attend(queries, keys, values), f"{name}.attn.c_proj", False))
        h = self._linear(self._norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", False)
        return g("Add", x, self._linear(self._activation(g, h), f"{name}.mlp.c_proj", False))

    def logits(self, x: str) -> str:
        return self._output_layer(self._norm(x, "ln_f"))

    def _norm(self, x: str, name: str) -> str:
        scale, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        return self._g("LayerNormalization", x, scale, bias, epsilon=self._epsilon)


class Llama(Family):
    _embedding, _tied_by_default = "embed_tokens.weight", False

    def __init__(self, config: ModelSettings) -> None:
        super().__init__(config)
        self.layers = config.integer("num_hidden_layers", 32)
        self.width = config.integer("hidden_size", 4096)
        self.longest = config.integer("max_position_embeddings", 2048)
        self.heads = config.integer("num_attention_heads", 32)
        self.kept_heads = config.integer("num_key_value_heads", self.heads)
        self.head_size = config.integer("head_dim", self.width // self.heads)
        if self.heads % self.kept_heads:
            raise config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
        if self.head_size % 2 or self.head_size > 1 << 16:
            raise config.invalid("head_dim", "an even number up to 65536")
        self._activation = ACTIVATIONS[config.choice("hidden_act", "silu", ACTIVATIONS)]
        self._epsilon = config.positive("rms_norm_eps", 1e-6)
        self._attention_bias = bool(config.get("attention_bias"))
        self._mlp_bias = bool(config.get("mlp_bias"))
        self._rope = Rope(config, self.head_size, self.longest)
        self._turns: list[str] = []

    def _least_mlp_rows(self) -> int:
        return 3 * self._config.integer("intermediate_size", 1)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return super()._shapes() | {
            "layers.0.self_attn.q_proj.weight": (self.heads * self.head_size, self.width),
            "layers.0.self_attn.k_proj.weight": (self.kept_heads * self.head_size, self.width),
        }

    def embed(self, tokens: str, positions: str) -> str:
        g = self._g
        cosines, sines = self._rope.tables(self._context)
        tables = [
            g.constant(np.hstack([cosines, cosines]), "cosines"),
            g.constant(np.hstack([-sines, sines]), "sines"),
        ]
        self._turns = [g("Reshape", g("Gather", table, positions), [0, 1, 2, -1]) for table in tables]
        return self._matrix(self._embedding).look_up(tokens)

    def layer(self, number: int, x: str, attend: Attend) -> str:
        g, name = self._g, f"layers.{number}"
        h = self._norm(x, f"{name}.input_layernorm")
        queries, keys, values = (
            self._by_heads(self._linear(h, f"{name}.self_attn.{n}_proj", True, self._attention_bias))
            for n in "qkv"
        )
        attended = attend(self._turned(queries), self._turned(keys), values)
        x = g("Add", x, self._linear(attended, f"{name}.self_attn.o_proj", True, self._attention_bias))
        h = self._norm(x, f"{name}.post_attention_layernorm")
        gate, up = (
            self._linear(h, f"{name}.mlp.{part}_proj", True, self._mlp_bias) for part in ("gate", "up")
        )
        gated = g("Mul", self._activation(g, gate), up)
        return g("Add", x, self._linear(gated, f"{name}.mlp.down_proj", True, self._mlp_bias))

    def logits(self, x: str) -> str:
        return self._output_layer(self._norm(x, "norm"))

    def _norm(self, x: str, name: str) -> str:
        g = self._g
        spread = g("Add", g("ReduceMean", g("Mul", x, x), axes=[-1]), self._epsilon)
        return g("Mul", g("Div", x, g("Sqrt", spread)), self._weight(f"{name}.weight"))

    def _turned(self, x: str) -> str:
        """Rotary positions. With a head's halves on an axis of their own, swapping them is only a view."""
        g, (cosines, sines) = self._g, self._turns
        halves = g("Reshape", x, [0, 0, 2, -1])
        swapped = g("Slice", halves, [1], [-3], [2], [-1])
        return g("Reshape", g("Add", g("Mul", halves, cosines), g("Mul", swapped, sines)), [0, 0, -1])


FAMILIES: dict[str, type[Family]] = {"gpt2": Gpt2, "llama": Llama}

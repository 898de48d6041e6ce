"""What differs between the families: embeddings, normalisation, projections and positions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from models.language.checkpoint import Checkpoint, Unsupported
from models.language.graph import Graph

Attend = Callable[
    [str, str, str], str
]  # from queries, keys and values [heads, tokens, size] to [tokens, width]


class Family(ABC):
    layers: int
    heads: int
    kept_heads: int  # of keys and values
    head_size: int
    longest: int

    def __init__(self, graph: Graph, checkpoint: Checkpoint, context: int) -> None:
        self._g, self._checkpoint, self._config, self._context = graph, checkpoint, checkpoint.config, context

    @abstractmethod
    def embed(self, tokens: str, positions: str) -> str: ...

    @abstractmethod
    def layer(self, number: int, x: str, attend: Attend) -> str: ...

    @abstractmethod
    def logits(self, x: str) -> str: ...

    def _weight(self, name: str) -> str:
        return name if self._g.has(name) else self._g.weight(name, self._checkpoint.read(name))

    def _linear(self, x: str, name: str, by_rows: bool) -> str:
        bias = [self._weight(f"{name}.bias")] if self._checkpoint.find(f"{name}.bias") else []
        return self._g("Gemm", x, self._weight(f"{name}.weight"), *bias, transB=int(by_rows))

    def _by_heads(self, x: str) -> str:
        return self._g("Transpose", self._g("Reshape", x, [0, -1, self.head_size]), perm=[1, 0, 2])

    def _output_layer(self, x: str, embedding: str, tied: bool) -> str:
        return self._linear(
            x, embedding if self._config.get("tie_word_embeddings", tied) else "lm_head", True
        )


class Gpt2(Family):
    def __init__(self, graph: Graph, checkpoint: Checkpoint, context: int) -> None:
        super().__init__(graph, checkpoint, context)
        checkpoint.require(activation_function="gelu_new", scale_attn_weights=True, add_cross_attention=False)
        checkpoint.require(scale_attn_by_inverse_layer_idx=False)
        config = checkpoint.config
        self.layers, self.longest = config["n_layer"], config["n_positions"]
        self.heads = self.kept_heads = config["n_head"]
        self.head_size = config["n_embd"] // self.heads

    def embed(self, tokens: str, positions: str) -> str:
        g = self._g
        return g(
            "Add",
            g("Gather", self._weight("wte.weight"), tokens),
            g("Gather", self._weight("wpe.weight"), positions),
        )

    def layer(self, number: int, x: str, attend: Attend) -> str:
        g, name, width = self._g, f"h.{number}", self.heads * self.head_size
        mixed = self._linear(self._norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn", False)
        queries, keys, values = (
            self._by_heads(g.cut(mixed, 1, n * width, (n + 1) * width)) for n in range(3)
        )
        x = g("Add", x, self._linear(attend(queries, keys, values), f"{name}.attn.c_proj", False))
        h = self._linear(self._norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc", False)
        cubic = g("Mul", h, g("Add", g("Mul", g("Mul", h, h), 0.044715), 1.0))
        gate = g("Add", g("Tanh", g("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
        return g("Add", x, self._linear(g("Mul", g("Mul", h, 0.5), gate), f"{name}.mlp.c_proj", False))

    def logits(self, x: str) -> str:
        return self._output_layer(self._norm(x, "ln_f"), "wte", tied=True)

    def _norm(self, x: str, name: str) -> str:
        scale, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        return self._g(
            "LayerNormalization", x, scale, bias, epsilon=self._config.get("layer_norm_epsilon", 1e-5)
        )


class Llama(Family):
    def __init__(self, graph: Graph, checkpoint: Checkpoint, context: int) -> None:
        super().__init__(graph, checkpoint, context)
        checkpoint.require(hidden_act="silu", rope_scaling=None, partial_rotary_factor=1)
        config = checkpoint.config
        rope = config.get("rope_parameters") or {}
        if rope.get("rope_type", "default") != "default":
            raise Unsupported(f"rope_type={rope['rope_type']!a:.80} is not supported, only 'default'")
        self.layers, self.longest = config["num_hidden_layers"], config["max_position_embeddings"]
        self.heads = config["num_attention_heads"]
        self.kept_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        self._base = np.float32(rope.get("rope_theta") or config.get("rope_theta", 10_000))
        self._turns: list[str] = []

    def embed(self, tokens: str, positions: str) -> str:
        g, size = self._g, self.head_size
        if not g.has("cosines"):
            rates = 1 / self._base ** (np.arange(0, size, 2, dtype=np.float32) / size)
            angles = np.outer(np.arange(self._context, dtype=np.float32), rates)
            g.weight("cosines", np.hstack([np.cos(angles), np.cos(angles)]))
            g.weight("sines", np.hstack([-np.sin(angles), np.sin(angles)]))
        self._turns = [
            g("Reshape", g("Gather", table, positions), [0, 2, -1]) for table in ("cosines", "sines")
        ]
        return g("Gather", self._weight("embed_tokens.weight"), tokens)

    def layer(self, number: int, x: str, attend: Attend) -> str:
        g, name = self._g, f"layers.{number}"
        h = self._norm(x, f"{name}.input_layernorm")
        queries, keys, values = (
            self._by_heads(self._linear(h, f"{name}.self_attn.{n}_proj", True)) for n in "qkv"
        )
        attended = attend(self._turned(queries), self._turned(keys), values)
        x = g("Add", x, self._linear(attended, f"{name}.self_attn.o_proj", True))
        h = self._norm(x, f"{name}.post_attention_layernorm")
        gate, up = (self._linear(h, f"{name}.mlp.{part}_proj", True) for part in ("gate", "up"))
        return g(
            "Add",
            x,
            self._linear(g("Mul", g("Mul", gate, g("Sigmoid", gate)), up), f"{name}.mlp.down_proj", True),
        )

    def logits(self, x: str) -> str:
        return self._output_layer(self._norm(x, "norm"), "embed_tokens", tied=False)

    def _norm(self, x: str, name: str) -> str:
        g = self._g
        spread = g(
            "Add", g("ReduceMean", g("Mul", x, x), axes=[-1]), float(self._config.get("rms_norm_eps", 1e-6))
        )
        return g("Mul", g("Div", x, g("Sqrt", spread)), self._weight(f"{name}.weight"))

    def _turned(self, x: str) -> str:
        """Rotary positions. With a head's halves on an axis of their own, swapping them is only a view."""
        g, (cosines, sines) = self._g, self._turns
        halves = g("Reshape", x, [0, 0, 2, -1])
        swapped = g("Slice", halves, [1], [-3], [2], [-1])
        return g("Reshape", g("Add", g("Mul", halves, cosines), g("Mul", swapped, sines)), [0, 0, -1])


FAMILIES: dict[str, type[Family]] = {"gpt2": Gpt2, "llama": Llama}

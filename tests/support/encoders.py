"""A tiny encoder, in which each token's result depends on its position and on the other tokens."""

import json

import numpy as np
import onnx
from onnx import numpy_helper, parser
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS, WIDTH, POSITIONS = 20, 6, 24
START, END, PAD = 17, 18, 19
TOKENS_ONLY = "float[batch, length, 6] last_hidden_state"

_GRAPH = """<ir_version: 8, opset_import: ["": 17]>
encoder ({kind}[{shape}] input_ids, {kind}[{shape}] attention_mask, {kind}[{shape}] token_type_ids,
         {kind}[{shape}] position_ids) => ({outputs}) <int64[1] one = {{1}}, int64[1] two = {{2}}> {{
    a = Gather (words, input_ids)
    b = Gather (types, token_type_ids)
    c = Gather (positions, position_ids)
    x = Sum (a, b, c)
    flags = Cast <to = 1> (attention_mask)
    mask = Unsqueeze (flags, two)
    kept = Mul (x, mask)
    total = ReduceSum (kept, one)
    mixed = Add (x, total)
    last_hidden_state = Tanh (mixed)
    sentence_embedding = Squeeze (total, one)
    pooler_output = Tanh (sentence_embedding)
}}"""


def tiny_encoder(outputs=TOKENS_ONLY, shape="batch, length", kind="int64"):
    model = parser.parse_model(_GRAPH.format(kind=kind, shape=shape, outputs=outputs))
    random = np.random.default_rng(0)
    for name, rows in (("words", WORDS), ("types", 2), ("positions", POSITIONS)):
        table = random.normal(0, 0.2, (rows, WIDTH)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(table, name))
    return model


def modules(*kinds):
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}"}
        for n, kind in enumerate(kinds)
    ]


def encoder_folder(folder, model=None, **changes):
    """Writes model.onnx, and its files as sentence-transformers has them. A change to None leaves one out."""
    files = {
        "config": {"model_type": "roberta", "max_position_embeddings": POSITIONS},
        "tokenizer_config": {"pad_token": "[PAD]", "model_max_length": 1e30},
        "modules": modules("Transformer", "Pooling", "Normalize"),
        "sentence_bert_config": {"max_seq_length": 20},
        "pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
    }
    (folder / "1_Pooling").mkdir(parents=True)
    for name, contents in (files | changes).items():
        if contents is not None:
            path = folder / ("1_Pooling/config.json" if name == "pooling" else f"{name}.json")
            path.write_text(json.dumps(contents))
    vocabulary = {str(n): n for n in range(START)} | {"[CLS]": START, "[SEP]": END, "[PAD]": PAD}
    tokeniser = Tokenizer(models.WordLevel(vocabulary, "0"))
    tokeniser.pre_tokenizer = pre_tokenizers.Whitespace()
    tokeniser.post_processor = processors.BertProcessing(("[SEP]", END), ("[CLS]", START))
    tokeniser.enable_truncation(4)
    tokeniser.save(str(folder / "tokenizer.json"))
    onnx.save(model or tiny_encoder(), folder / "model.onnx")
    return folder

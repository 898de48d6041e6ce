"""Small models that train an RNN, a GRU or an LSTM, and a dense layer before it."""

import numpy as np

from support.training import network, node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BATCH, FEATURES, HIDDEN = 4, 3, 2


def layer(op, given="", used="Y Yh", steps=5, **attributes):
    """`given` lists the optional inputs that the node has, and `used` the outputs that the loss reads."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    batch_first, width = attributes.get("layout"), GATES[op] * HIDDEN
    state = (BATCH, directions, HIDDEN) if batch_first else (directions, BATCH, HIDDEN)
    optional = {
        "B": (directions, 2 * width),
        "lengths": np.minimum(steps, [2, steps, 0, 1]).astype(np.int32),
        "h": state,
        **({"c": state, "P": (directions, 3 * HIDDEN)} if op == "LSTM" else {}),
    }
    weights = {"W": (directions, width, FEATURES), "R": (directions, width, HIDDEN), "first": (FEATURES,) * 2}
    weights |= {name: it for name, it in optional.items() if name in given.split()}
    inputs = " ".join(name if name in weights else "" for name in ("W", "R", *optional))
    outputs = ["Y", "Yh", "Yc"] if op == "LSTM" else ["Y", "Yh"]
    nodes = [
        node("MatMul", "x first", "a"),
        node("Transpose", "a", "X", perm=[0, 1, 2] if batch_first else [1, 0, 2]),
        node(op, f"X {inputs}", " ".join(outputs), hidden_size=HIDDEN, **attributes),
    ]
    read = [name for name in outputs if name in used.split()]
    for name in read:
        order = [2, 0, 1, 3] if name == "Y" else [1, 0, 2]
        nodes.append(node("Transpose", name, f"{name}.t", perm=sorted(order) if batch_first else order))
        nodes.append(node("Flatten", f"{name}.t", f"{name}.flat"))
    nodes.append(node("Concat", " ".join(f"{name}.flat" for name in read), axis=1))
    return network(nodes, (BATCH, steps, FEATURES), weights)

"""Lists the operators that the host resolves itself while it flattens a model. None reaches a skeleton."""

from grt.model.flatten import branching, data_operators, language, loops, sequences
from grt.model.flatten.host_call import HostOperator
from grt.model.flatten.ort_ops import fused, generation, quantised, transformers

# An operator outside ONNX's own domain is listed as "domain.Name".
HOST_OPERATORS: dict[str, HostOperator] = {
    **branching.OPERATORS,
    **loops.OPERATORS,
    **data_operators.OPERATORS,
    **sequences.OPERATORS,
    **language.OPERATORS,
    **fused.OPERATORS,
    **generation.OPERATORS,
    **quantised.OPERATORS,
    **transformers.OPERATORS,
}

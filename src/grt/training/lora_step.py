"""Defines `LoraStep`, which trains a LoRA adapter while its language model stays as it is stored."""

import onnx

from grt.errors import InputError
from grt.model.load.graph import LazyModel, read_graph
from grt.training.derivation import Trainee
from grt.training.peft_adapter import LORA_KEY, LoraDescription
from grt.training.step import TrainingStep, checked_recipe, fix_inputs

DEFAULT_LORA_BATCH = 4


class LoraStep(TrainingStep):
    """One step of predicting each next token, on a model from `grt_models.language.build_for_lora`.

    Its fields are `tokens` and `labels`. Its trained `model` holds only the adapter, for `PeftAdapter`.
    `tokeniser` is the result of `Tokeniser.pack`, with which the parties' texts become examples.
    """

    def __init__(
        self, model: LazyModel, *, optimiser: str = "adamw", batch: int | None = None, tokeniser: bytes = b""
    ) -> None:
        recipe = checked_recipe("token-cross-entropy", optimiser)
        graph = read_graph(model)
        if not (described := graph.metadata.custom_metadata_map.get(LORA_KEY)):
            raise InputError("the model has no adapter to train; build it with `build_for_lora`")
        self.lora: LoraDescription = LoraDescription.parse(described)
        self.trained = list(self.lora.tensors)
        self.statistics, self.fixed, self.tied, self.parted = [], [], [], []
        self.shapes = {name: graph.body.constants[name].shape for name in self.trained}
        self.tokeniser = tokeniser
        # The template goes to the receivers, so it is made afresh, and not by leaving out the base.
        template = onnx.ModelProto(metadata_props=[{"key": LORA_KEY, "value": described}])
        for name, shape in self.shapes.items():
            template.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=shape)
        self.template = bytes(template.SerializeToString())
        inputs = fix_inputs(graph, DEFAULT_LORA_BATCH if batch is None else batch, {}, {})
        trainee = Trainee(
            graph,
            inputs,
            self.shapes,
            len(self.trained),
            lambda name: name not in self.shapes,
            keeps_narrow=True,
        )
        self._derive(trainee, recipe)

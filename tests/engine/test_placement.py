from dataclasses import replace

import pytest
import torch

from capt_ray.engine.architectures import get_layers
from capt_ray.tasks.forward import run_models
from tests import tiny

META = torch.device("meta")
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("architecture", "compiled"), [("llama", False), ("llama", True), ("gpt2", False), ("opt", False)]
)
def test_layers_are_split_across_devices_in_order_and_inputs_are_moved(tmp_path, architecture, compiled):
    """The meta device substitutes for a second GPU: torch raises an error if meta and CPU tensors are mixed."""
    rows = tiny.make_text_rows(3)
    task, hardware = tiny.create_task([tiny.make_model(tmp_path, architecture, num_hidden_layers=4)], rows)
    (model,) = task.load_inference_models(replace(hardware, devices=(CPU, META)), should_compile=compiled)
    layers = get_layers(model.backbone.transformer)
    input_devices = []
    assert [{parameter.device for parameter in layer.parameters()} for layer in layers] == [
        {CPU},
        {CPU},
        {META},
        {META},
    ]
    assert {parameter.device for parameter in set(model.parameters()) - set(layers.parameters())} == {CPU}
    for layer in layers:
        layer.register_forward_hook(lambda _, inputs, __: input_devices.append(inputs[0].device), prepend=True)
    # The last layer's output is copied to the first device, which fails only because meta tensors have no data.
    with torch.compiler.set_stance("force_eager"), pytest.raises(NotImplementedError, match="Cannot copy out of meta"):
        run_models([model], [task.encoders[0](rows)])
    assert input_devices == [CPU, CPU, META, META]

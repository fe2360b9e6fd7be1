"""A PyTorch module against its ONNX export, after someone has edited one node of the export.

Usage: python examples/diff_export.py
"""

import torch
from onnx import helper

import tfdbg_cli


class Decoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.head = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.Conv2d(8, 2, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = torch.relu(self.mix(image))
        large = torch.nn.functional.interpolate(features, scale_factor=2, mode="bilinear", align_corners=True)
        return self.head(large)


torch.manual_seed(0)
module, image = Decoder().eval(), torch.randn(1, 3, 16, 16)
program = torch.onnx.export(module, (image,), verbose=False)
assert program
model = program.model_proto
print(tfdbg_cli.diff(module, model, image), end="\n\n")

# Some runtimes lack align_corners, and changing it is a common way to make a model load there.
resize = next(node for node in model.graph.node if node.op_type == "Resize")
mode = next(attribute for attribute in resize.attribute if attribute.name == "coordinate_transformation_mode")
mode.CopyFrom(helper.make_attribute(mode.name, "half_pixel"))
print(tfdbg_cli.diff(module, model, image))

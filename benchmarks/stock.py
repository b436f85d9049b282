"""The peers' form of our model."""

from onnx import TensorProto, helper, numpy_helper
from torch import nn

from sensorserve.model import SensorRegressor
from sensorserve.model.regressor import linear_layers
from sensorserve.ops.activations import activation_name


def stock_layers(model: SensorRegressor) -> nn.Sequential:
    """The same layers and parameters, run by PyTorch's own kernels."""
    layers = [module for layer in linear_layers(model) for module in (layer, model.activation)]
    return nn.Sequential(*layers[:-1])


def onnx_graph(model: SensorRegressor) -> bytes:
    """The graph that torch.onnx exports for these layers."""
    nodes, weights, value = [], [], "x"
    for i, layer in enumerate(linear_layers(model)):
        if i and activation_name(model.activation) == "relu":
            nodes.append(helper.make_node("Relu", [value], [value := f"a{i}"]))
        elif i:
            nodes.append(helper.make_node("Sigmoid", [value], [f"s{i}"]))
            nodes.append(helper.make_node("Mul", [value, f"s{i}"], [value := f"a{i}"]))
        for name, tensor in ((f"w{i}", layer.weight), (f"b{i}", layer.bias)):
            weights.append(numpy_helper.from_array(tensor.detach().numpy(), name))
        nodes.append(
            helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [value := f"z{i}"], transB=1)
        )
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", model.input.in_features])
    y = helper.make_tensor_value_info(value, TensorProto.FLOAT, ["n", model.output.out_features])
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return proto.SerializeToString()

"""A table's default model and its encoding as an ONNX graph, which takes raw columns."""

from itertools import count
from typing import Any

import numpy as np

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import Encoding, Table
from shufflefl_mq.storage.model_files import Arrays
from shufflefl_mq.tabular.feature_map import MISSING_CODE, FeatureMap, get_target_scaling

try:
    from onnx import NodeProto, TensorProto, helper, numpy_helper
except ImportError:
    raise UserError("--format onnx needs the `onnx` extra: pip install onnx") from None

# The oldest versions that have every operator used, so that older runtimes load the file.
_OPSETS = (helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 2))


class _GraphBuilder:
    """Collects nodes. An operand is the name of a value, or an array that becomes a constant."""

    def __init__(self, reserved_names: list[str]) -> None:
        self.nodes: list[NodeProto] = []
        self._names = (name for index in count() if (name := f"value_{index}") not in reserved_names)

    def add_node(self, operator: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        inputs = [
            item if isinstance(item, str) else self.add_node("Constant", value=numpy_helper.from_array(np.array(item)))
            for item in operands
        ]
        self.nodes.append(helper.make_node(operator, inputs, [output := output or next(self._names)], **attributes))
        return output


def build_onnx_model(table: Table | None, tensors: Arrays) -> bytes:
    """Serialise the model. It has one input for each column, and one output, which has the target's name."""
    prefix = "" if table and table.classes else "model."
    shapes = {name.removeprefix(prefix): tensor.shape for name, tensor in tensors.items()}
    output_count = (table and len(table.classes)) or 1
    if not table or shapes != {"weight": (output_count, len(table.input_names)), "bias": (output_count,)}:
        raise UserError("--format onnx needs a table's default model; for another, use load_model and torch.onnx")
    graph, target = _GraphBuilder(table.columns), table.target
    weight, bias = (tensors[prefix + name].astype(np.float32) for name in ("weight", "bias"))
    outputs = graph.add_node("Gemm", _encode_columns(graph, table), weight, bias, transB=1)
    if table.classes:
        graph.add_node("Softmax", outputs, axis=1, output=target)
    else:
        offset, scale = np.array(get_target_scaling(table), np.float32)
        graph.add_node("Add", graph.add_node("Mul", outputs, scale), offset, output=target)
    inputs = [
        helper.make_tensor_value_info(
            name, TensorProto.DOUBLE if name in table.numbers else TensorProto.STRING, ["rows"]
        )
        for name in table.input_columns
    ]
    output = helper.make_tensor_value_info(target, TensorProto.FLOAT, ["rows", output_count])
    definition = helper.make_graph(graph.nodes, "table", inputs, [output])
    model = helper.make_model_gen_version(definition, opset_imports=_OPSETS, producer_name="shufflefl-mq")
    helper.set_model_props(model, {"table": table.model_dump_json(include={"target", "numbers", "categories"})})
    return bytes(model.SerializeToString())


def _create_feature_map(table: Table) -> FeatureMap:
    if table.encoding:
        return FeatureMap(table)
    # Without an encoding, each number has one segment, from -1 to 1 over its range.
    features = FeatureMap(table.model_copy(update={"encoding": Encoding(curve_count=1)}))
    bounds = np.reshape([table.numbers[name] for name in table.input_columns if name in table.numbers], (-1, 2))
    features.knots, features.knot_gaps = bounds[:, :1], np.diff(bounds)
    features.curve_starts = np.full((len(bounds), 1), -1, np.float32)
    features.curve_steps = np.full((len(bounds), 1, 1), 2, np.float32)
    return features


def _encode_columns(graph: _GraphBuilder, table: Table) -> str:
    """Add the equivalent of `create_encoder(table).encode_rows`, and return the name of its result."""
    features, add_node, zero = _create_feature_map(table), graph.add_node, np.float32(0)
    curves: list[str] = []
    codes = []
    for column in table.input_columns:
        cells = add_node("Unsqueeze", column, [1])
        if values := table.categories.get(column):
            mapping: Any = {"keys_strings": values, "values_floats": list(map(float, range(len(values))))}
            codes.append(add_node("LabelEncoder", cells, domain="ai.onnx.ml", default_float=-1.0, **mapping))
            continue
        index, is_missing = len(curves), add_node("IsNaN", add_node("Cast", cells, to=TensorProto.FLOAT))
        knots, knot_gaps = features.knots[index], features.knot_gaps[index]
        cells = add_node("Clip", cells, *table.get_bounds(column))
        cells = add_node("Cast", cells, to=helper.np_dtype_to_tensor_dtype(knots.dtype))
        fractions = add_node("Div", add_node("Sub", cells, knots), knot_gaps)
        fractions = add_node("Clip", add_node("Cast", fractions, to=TensorProto.FLOAT), zero, np.float32(1))
        curve = add_node("Gemm", fractions, features.curve_steps[index], features.curve_starts[index])
        curves.append(add_node("Where", is_missing, zero, curve))
        codes.append(add_node("Where", is_missing, np.float32(MISSING_CODE), zero))
    selected_codes = add_node("Gather", add_node("Concat", *codes, axis=1), features.indicator_columns, axis=1)
    indicators = add_node("Cast", add_node("Equal", selected_codes, features.indicator_codes), to=TensorProto.FLOAT)
    indicators = add_node("Sub", indicators, features.indicator_means)
    indicators = add_node("Mul", indicators, np.float32(features.indicator_scale))
    inputs = add_node("Gather", add_node("Concat", *curves, indicators, axis=1), features.order, axis=1)
    if not len(features.pairs):
        return inputs
    products = add_node("Mul", *(add_node("Gather", inputs, indices, axis=1) for indices in features.pairs.T))
    return add_node("Concat", inputs, add_node("Mul", products, np.float32(features.pair_scale)), axis=1)

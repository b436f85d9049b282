"""Small files that are written here: ops that have no node tests, and all that is refused."""

import os
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from sensorserve.convert.from_module import Interface
from sensorserve.convert.onnx.file import MAX_BYTES
from sensorserve.convert.onnx.from_onnx import read_onnx
from sensorserve.convert.onnx.rules.table import RULES, Rule
from sensorserve.errors import SensorserveError
from sensorserve.model.format.file import ModelFileError, read_card
from tests.support.commands import command
from tests.support.onnx_files import imported, predictions, runtime_answers, written

RELU = "(float[N,2] x) => (float[N,2] y) { y = Relu(x) }"


def refusal(path):
    with pytest.raises(ModelFileError) as caught:
        read_onnx(path, Interface())
    return str(caught.value)


def stumps(modes):
    """One tree for each mode and each way for NaN, with an output of its own."""
    count = 2 * len(modes)
    trees, texts = [*range(count)], ", ".join(f'"BRANCH_{m}", "LEAF", "LEAF"' for m in modes * 2)
    return f"""(float[N,2] x) => (float[N,{count}] y) {{ y = ai.onnx.ml.TreeEnsembleRegressor<
        n_targets={count}, nodes_modes=[{texts}], nodes_treeids={sorted(trees * 3)},
        nodes_nodeids={[0, 1, 2] * count}, nodes_featureids={[0] * 3 * count},
        nodes_values={[0.5] * 3 * count}, nodes_truenodeids={[1, 0, 0] * count},
        nodes_falsenodeids={[2, 0, 0] * count},
        nodes_missing_value_tracks_true={sorted([0, 1] * 3 * len(modes))},
        target_treeids={sorted(trees * 2)}, target_nodeids={[1, 2] * count},
        target_ids={sorted(trees * 2)}, target_weights={[1.5, 2.5] * count}>(x) }}"""


ANSWERED = {
    "each kind of split": stumps(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]),
    "a test for NaN by equality": """(float[N,2] x) => (float[N,2] y) {
        fill = Constant<value_float=4.0>()  known = Equal(x, x)  y = Where(known, x, fill) }""",
    "norms side by side": """(float[N,2] x) => (float[N,6] y) {
        z = ai.onnx.ml.Imputer<imputed_value_floats=[0.0], replaced_value_float=nan>(x)
        a = ai.onnx.ml.Normalizer<norm="MAX">(z)
        b = ai.onnx.ml.Normalizer<norm="L1">(z)
        c = ai.onnx.ml.Normalizer<norm="L2">(z)
        y = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2, 1, 3]>(a, b, c) }""",
    "a branch on a size, and a sequence": """(float[1,2] x) => (float[1,1] y) {
        z = ai.onnx.ml.Imputer<imputed_value_floats=[3.0], replaced_value_float=nan>(x)
        size = Size(z)  one = Constant<value_int=1>()  wide = Greater(size, one)
        parts = SplitToSequence<axis=1>(z)
        y = If(wide) <then_branch = a () => (float[1,1] p) { p = SequenceAt(parts, one) },
                      else_branch = b () => (float[1,1] q) { q = Identity(z) }> }""",
}


@pytest.mark.parametrize("name", ANSWERED)
def test_it_gives_onnx_runtimes_answers(tmp_path, name):
    path = written(tmp_path / "m.onnx", ANSWERED[name])
    near = np.nextafter(np.float32(0.5), np.float32([0, 0.5, 1]))
    x = np.float32([(a, b) for a in (*near, np.nan, -3, 0) for b in (-2, 0, 7)])
    wanted = np.concatenate([runtime_answers(path, x=row[None])[0] for row in x])
    np.testing.assert_allclose(predictions(imported(path), x), wanted, rtol=1e-6)


def test_a_binarizer_makes_the_row_of_a_nan_bad(tmp_path):
    text = """(float[N,1] a, float[N,1] b) => (float[N,1] y) {
        c = ai.onnx.ml.Imputer<imputed_value_floats=[3.0], replaced_value_float=nan>(a)
        d = ai.onnx.ml.Binarizer(b)  y = Add(c, d) }"""
    found = predictions(imported(written(tmp_path / "m.onnx", text)), [[np.nan, 2], [1, np.nan]])
    np.testing.assert_array_equal(found, [[4], [np.nan]])


def test_a_file_that_answers_only_readings_of_plant_size(tmp_path):
    text = """(float[N,2] x) => (float[N,2] y) {
        zero = Constant<value_floats=[273.0, 101325.0]>()
        above = Sub(x, zero)  y = Sqrt(above) }"""
    predictor = imported(written(tmp_path / "m.onnx", text))
    assert predictions(predictor, [[282, 101425]]).tolist() == [[3, 10]]


def test_beside_a_usual_window_no_input_is_turned(tmp_path):
    text = "(float[N,T,3] x, float[N,1,3] last) => (float[N,T,3] y) { y = Sub(x, last) }"
    card = imported(written(tmp_path / "m.onnx", text), window=3).card
    assert [tensor.shape for tensor in card.input_tensors] == [[3, 3], [1, 3]]


@pytest.mark.parametrize("names", [{"inputs": ["T", "P"]}, {"outputs": ["CO", "NOX"]}])
def test_the_files_own_names_are_not_swapped(tmp_path, names):
    text = "(float[N] P, float[N] T) => (float[N] NOX, float[N] CO) { NOX = Neg(P)  CO = Abs(T) }"
    with pytest.raises(ModelFileError, match=r"in the file's order: (P, T|NOX, CO)"):
        read_onnx(written(tmp_path / "m.onnx", text), Interface(**names))


def test_a_single_score_is_not_called_a_probability(tmp_path):
    """skl2onnx gives a RidgeClassifier of two classes such an output."""
    text = "(float[N,1] x) => (float[N,1] probabilities) { probabilities = Neg(x) }"
    assert imported(written(tmp_path / "m.onnx", text)).card.outputs[0].name == "score"


def test_text_gets_its_labels_from_the_file_and_from_the_flag(tmp_path):
    text = """(string[N] fuel) => (string[N] grade) {
        code = ai.onnx.ml.CategoryMapper<cats_strings=["oil", "gas"], cats_int64s=[5, 9]>(fuel)
        grade = ai.onnx.ml.LabelEncoder<keys_int64s=[9, 5], values_strings=["clean", "dirty"],
            default_string="other">(code) }"""
    path = written(tmp_path / "m.onnx", text)
    np.savez(
        tmp_path / "io.npz", inputs=["gas", "wood", "oil"], outputs=["clean", "other", "dirty"]
    )
    flags = f"--input fuel --category fuel=wood,gas --verify {tmp_path}/io.npz"
    command(f"import {path} --name m --models {tmp_path} {flags}")
    assert read_card(tmp_path / "m/1.safetensors").inputs[0].labels == ["wood", "gas", "oil"]


def test_all_that_is_unsupported_is_named_at_once(tmp_path):
    text = """(float16[N,2] x) => (float[N,2] y) {
        a = Det(x)  b = com.microsoft.FastGelu(a)  c = Resize<mode="cubic">(b)
        y = Relu<leak=0.5>(c) }"""
    words = refusal(written(tmp_path / "m.onnx", text, '"": 99'))
    causes = "op Det", "com.microsoft.FastGelu", "`mode` = cubic", "`leak`", "float16", "opset 99"
    assert [cause for cause in causes if cause not in words] == []


REFUSED = {
    "fixed at 4 rows": RELU.replace("N", "4"),
    "any number of columns": RELU.replace("N,2] x", "N,K] x"),
    "must be [rows], [rows, inputs] or": RELU.replace("N,2", "N,3,8,8"),
    "rows depend on each other": RELU.replace("Relu", "Softmax<axis=0>"),
    "no earlier node gives": RELU.replace("Relu(x)", "Relu(y)"),
    "fails for one row": RELU.replace(
        "y = Relu(x)", "w = Constant<value_floats=[1.0, 2.0, 3.0]>() y = Add(x, w)"
    ),
    "ConstantOfShape with a result of over": RELU.replace(
        "y = Relu(x)",
        "n = Constant<value_ints=[100000, 100000, 2]>() w = ConstantOfShape(n) y = Add(x, w)",
    ),
    "Reshape with `shape` computed from the inputs": RELU.replace(
        "y = Relu(x)", "n = Cast<to=7>(x) y = Reshape(x, n)"
    ),
    "answers only 0 of": RELU.replace("y = Relu(x)", "z = Sub(x, x) y = Log(z)"),
    "a loop": stumps(["LEQ"]).replace("truenodeids=[1,", "truenodeids=[0,"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_names_its_cause(tmp_path, words):
    assert words in refusal(written(tmp_path / "m.onnx", REFUSED[words]))


def running_sum(inputs, offset):
    return f"""({inputs}) => (float[N,2] y) {{
        axis = Constant<value_int=0>()  offset = {offset}
        total = CumSum(x, axis)  y = Add(total, offset) }}"""


MIXING = {
    "outputs of plant size": running_sum("float[N,2] x", "Constant<value_float=101325.0>()"),
    "beside an input of one row": running_sum("float[N,2] x, float[1,2] start", "Identity(start)"),
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_depend_on_each_other_are_found(tmp_path, name):
    assert "rows depend on each other" in refusal(written(tmp_path / "m.onnx", MIXING[name]))


def test_a_wrong_translation_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, ("", "Relu"), Rule(lambda c, x: x, "refuses"))
    assert "differs from ONNX Runtime" in refusal(written(tmp_path / "m.onnx", RELU))


def test_damaged_and_huge_files(tmp_path):
    whole = (path := written(tmp_path / "m.onnx", RELU)).read_bytes()
    for length in range(len(whole) - 30):
        path.write_bytes(whole[:length])
        assert "not a whole ONNX file" in refusal(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n")
    assert "git lfs pull" in refusal(path)
    os.truncate(path, MAX_BYTES + 1)
    assert f"over {MAX_BYTES:,} bytes" in refusal(path)


def with_external_data(tmp_path, *, in_node=False, **fields):
    """Writes inner/m.onnx, which adds a tensor. Both that folder and its parent have the data."""
    (folder := tmp_path / "inner").mkdir()
    for place in (folder, tmp_path):
        (place / "w.bin").write_bytes(np.float32([0, 3, 4]).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    (folder / "up").symlink_to(tmp_path)
    model = onnx.load(path := written(folder / "m.onnx", RELU.replace("Relu(x)", "Add(x, w)")))
    tensor = numpy_helper.from_array(np.float32([0, 0]), "w")
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "w.bin", "offset": "4"} | fields).items():
        tensor.external_data.add(key=key, value=value.format(tmp_path))
    if in_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_beside_the_file_is_read(tmp_path):
    assert predictions(imported(with_external_data(tmp_path)), [[1, 1]]).tolist() == [[4, 5]]


OUTSIDE = "outside the file's own folder"
EXTERNAL = {
    "a parent": ({"location": "../w.bin"}, OUTSIDE),
    "a parent, in a node": ({"location": "../w.bin", "in_node": True}, OUTSIDE),
    "an absolute path": ({"location": "{}/inner/w.bin"}, OUTSIDE),
    "a link": ({"location": "link.bin"}, OUTSIDE),
    "a linked folder": ({"location": "up/w.bin"}, OUTSIDE),
    "no file": ({"location": "gone.bin"}, "Copy it there too"),
    "too long": ({"length": "9999999999999"}, "cut short"),
    "too short": ({"length": "4"}, "'w' is damaged"),
    "a negative offset": ({"offset": "-4"}, "no number"),
}


@pytest.mark.parametrize(("fields", "words"), EXTERNAL.values(), ids=EXTERNAL)
def test_other_external_data_is_refused(tmp_path, fields, words):
    assert words in refusal(with_external_data(tmp_path, **fields))


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    path = written(tmp_path / "m.onnx", RELU)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for name in ("from_onnx", "runtime"):
        monkeypatch.delitem(sys.modules, f"sensorserve.convert.onnx.{name}")
    with pytest.raises(SensorserveError, match=r"onnxruntime.*pip install '.\[onnx\]'"):
        command(f"import {path} --name m --models {tmp_path}")

"""The decoder's resizing, cropping, padding and normalisation, as ONNX nodes."""

import numpy as np
import onnx

from finetune_app.data.preprocessing import Preprocessing

# Pillow's filters, or the nearest that ONNX has.
_LINEAR = 'mode="linear", antialias=1, exclude_outside=1'
_CUBIC = 'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5'
_NEAREST = 'mode="nearest", nearest_mode="round_prefer_ceil"'
_FILTERS = {"bicubic": _CUBIC, "lanczos": _CUBIC, "nearest": _NEAREST}

# As in `Preprocessing.placement`: from the image's `size` to the size that it is `scaled` to.
_SQUASH = "scaled = Identity(target)"
_SHORT_SIDE = """
    short = ReduceMin(size)
    product = Mul(target, size)
    exact = Div(product, short)
    scaled = Floor(exact)
"""
_RATIO = """
    ratios = Div(size, target)
    ratio = Reduce{}(ratios)
    exact = Div(size, ratio)
    rounded = Round(exact)
    scaled = Max(rounded, one)
"""
# Negative pads crop. They cover all axes, as onnxruntime misplaces named ones in an int8 model.
_GRAPH = """
fit (uint8[height, width, 3] image) => (float[1, 3, ?, ?] images) {{
    shape = Shape<end=2>(image)
    size = Cast<to=11>(shape)
    {scaling}
    sizes = Cast<to=7>(scaled)
    planes = Transpose<perm=[2, 0, 1]>(image)
    batch = Unsqueeze(planes, first)
    all_sizes = Concat<axis=0>(leading, sizes)
    resized = Resize<{filter}>(batch, , , all_sizes)

    missing = Sub(wanted, scaled)
    half = Div(missing, two)
    padded_by = Floor(half)
    cropped_by = Round(half)
    is_short = Less(scaled, wanted)
    before = Where(is_short, padded_by, cropped_by)
    after = Sub(missing, before)
    margins = Concat<axis=0>(none, before, none, after)
    pads = Cast<to=7>(margins)
    floats = Cast<to=1>(resized)
    above_fill = Sub(floats, fill)
    fitted = Pad(above_fill, pads)
    centred = Sub(fitted, mean_above_fill)
    images = Div(centred, std)
}}
"""


def take_raw_pixels(graph: onnx.GraphProto, preprocessing: Preprocessing) -> None:
    """Make a graph for one normalised image take a uint8 `image` (height, width, 3) instead."""
    mode, wanted = preprocessing.crop_mode, np.array(preprocessing.input_size, float)
    target = np.floor(wanted / preprocessing.crop_pct)
    scaling = _SQUASH if mode == "squash" else _RATIO.format("Max" if mode == "border" else "Min")
    if mode == "center" and target[0] == target[1]:
        scaling = _SHORT_SIDE
    resample = _FILTERS.get(preprocessing.interpolation, _LINEAR)
    front = onnx.parser.parse_graph(_GRAPH.format(scaling=scaling, filter=resample))

    mean, std = (255 * np.reshape(v, (-1, 1, 1)) for v in (preprocessing.mean, preprocessing.std))
    fill = mean.round() * (mode == "border")
    levels = {"fill": fill, "mean_above_fill": mean - fill, "std": std}
    constants = {"target": target, "wanted": wanted, "one": 1.0, "two": 2.0}
    constants |= {"first": [0], "leading": [1, 3], "none": [0.0, 0.0]}
    constants |= {name: level.astype(np.float32) for name, level in levels.items()}
    for name in sorted({name for node in front.node for name in node.input} & set(constants)):
        front.initializer.append(onnx.numpy_helper.from_array(np.asarray(constants[name]), name))

    front = onnx.compose.add_prefix_graph(front, "fit/", rename_inputs=False, rename_outputs=False)
    for place, node in enumerate(front.node):
        graph.node.insert(place, node)
    graph.initializer.extend(front.initializer)
    graph.value_info.append(graph.input.pop())
    graph.input.extend(front.input)

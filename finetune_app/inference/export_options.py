"""What can be refused before an export loads its libraries, which takes seconds."""

from importlib.util import find_spec
from pathlib import Path

from finetune_app.core.errors import UserError
from finetune_app.core.files import require_writable

_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def check_export_options(output: Path, needs_check: bool, has_check: bool) -> None:
    if not all(find_spec(package) for package in _ONNX_PACKAGES):
        raise UserError("ONNX export needs the onnx extra: pip install onnx onnxscript onnxruntime")
    if needs_check and not has_check:
        raise UserError(
            "--int8, --split and data.KEY=VALUE need --check with labelled photos. "
            "int8 can ruin a model without an error, so it is always measured."
        )
    require_writable(output, "ONNX export")

"""Use every extra once, in the working folder and with no download. check_image.sh runs it.

It trains from a peft adapter on a Hugging Face data set, predicts on DICOM and HEIC files, and
exports the model.
"""

import datasets
import numpy as np
import onnxruntime
import peft
import pillow_heif
import pydicom
import sentencepiece
import transformers
from PIL import Image

import finetune_app


def save_adapter() -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("base")
    base = transformers.ViTForImageClassification.from_pretrained("base")
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained("adapter")


def save_dicom(pixels: np.ndarray, path: str) -> None:
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(pixels, "MONOCHROME2", 8)
    scan.save_as(path, enforce_file_format=True)


def main() -> None:
    random = np.random.default_rng(0)
    dark = random.integers(0, 60, (13, 32, 32), np.uint8)
    light = random.integers(190, 256, (13, 32, 32), np.uint8)
    images = [Image.fromarray(pixels) for pixels in (*dark[1:], *light[1:])]
    labels = ["dark"] * 12 + ["light"] * 12
    save_adapter()
    result = finetune_app.train(
        datasets.Dataset.from_dict({"image": images, "label": labels}),
        overrides=[
            "+experiment=folder",
            "model=huggingface",
            "model.name=adapter",
            "thaw=linear_probe",
            "data.group_look_alikes=false",
            "tracker=none",
        ],
    )

    save_dicom(dark[0], "dark.dcm")
    pillow_heif.from_pillow(Image.fromarray(light[0]).convert("RGB")).save("light.heic")
    answers = finetune_app.predict(result.model, ["dark.dcm", "light.heic"])
    assert [answer["label"] for answer in answers] == ["dark", "light"], answers

    session = onnxruntime.InferenceSession(finetune_app.export(result.model, end_to_end=True))
    probabilities, _ = session.run(None, {"image": np.dstack([light[0]] * 3)})
    assert probabilities.argmax() == 1, probabilities
    print(f"Every extra works. zero-shot has sentencepiece {sentencepiece.__version__}.")


if __name__ == "__main__":
    main()

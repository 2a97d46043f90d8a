"""Colour profiles and transparency."""

import io
from functools import lru_cache

from PIL import Image, ImageCms

_LIGHT = 230  # of 255: hardly visible on white


def as_a_viewer_shows(image: Image.Image, profile: bytes | None) -> Image.Image:
    """In sRGB and opaque, as the photos were that the backbones learnt from."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
    elif profile and image.mode == "P":
        image = image.convert("RGB")
    if profile and image.mode != "L" and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGBA":
        return image
    # The colours beneath clear pixels are arbitrary, so the ground is one that shows the rest.
    visible = image.convert("L").histogram(image.getchannel("A").point(lambda a: a > 32))
    is_light = 2 * sum(visible[_LIGHT:]) > sum(visible)
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "black" if is_light else "white"), image
    )


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or of other channels."""
    try:
        stated = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (stated.profile.profile_description or "").startswith("sRGB IEC"):
            return None
        srgb = ImageCms.createProfile("sRGB")
        # Without the cache of the last pixel, threads can share it.
        shared = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(
            stated, srgb, mode, mode.replace("CMYK", "RGB"), flags=shared
        )
    except (OSError, ImageCms.PyCMSError):
        return None

"""How an image becomes the model's input, in timm's terms."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Preprocessing:
    image_size: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bilinear"
    crop_pct: float = 0.875
    crop_mode: str = "center"

    @property
    def resize(self) -> int:
        """The short side before the centre crop, and the side of a decoded image."""
        return max(self.image_size, int(self.image_size / self.crop_pct))

    @property
    def margin(self) -> int:
        return round((self.resize - self.image_size) / 2)

    def centre_view(self, decoded: torch.Tensor) -> torch.Tensor:
        """Decoded uint8 images (N, H, W, 3) as the model sees them outside training."""
        window = slice(self.margin, self.margin + self.image_size)
        return self.normalize(decoded[:, window, window].permute(0, 3, 1, 2).float())

    def normalize(self, images: torch.Tensor) -> torch.Tensor:
        """Takes floats from 0 to 255, and may overwrite them."""
        mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        images = images.sub_(mean * 255).div_(std * 255)
        return images.contiguous(memory_format=torch.channels_last)

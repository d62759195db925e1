"""Name what a photograph shows, with a ResNet-18 trained on ImageNet.

Needs huggingface_hub, numpy and Pillow. The first run downloads 47 MB.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import tensorplay as tp
from tensorplay import Tensor, nn
from tensorplay.nn import functional as F

MODEL = "timm/resnet18.a1_in1k"
# The model's own files do not name the classes. This one lists the same thousand, in that order.
LABELS = "microsoft/resnet-50"
# The preparation that the model's config.json asks for.
SIDE, CROP, MEAN, DEVIATION = 224, 0.95, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(self.downsample(x) + change)


def stage(inputs: int, outputs: int) -> nn.Sequential:
    """Two blocks. Doubling the channels halves the picture."""
    return nn.Sequential(Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2 = stage(64, 64), stage(64, 128)
        self.layer3, self.layer4 = stage(128, 256), stage(256, 512)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def load() -> tuple[ResNet18, dict[str, str]]:
    """The trained model, and the name of each class by its number."""
    with tp.device("meta"):
        model = ResNet18()
    model.load_state_dict(tp.load(hf_hub_download(MODEL, "model.safetensors")), assign=True)
    config = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_bytes())
    return model.eval(), config["id2label"]


def read_image(path: Path) -> Tensor:
    """The middle of a picture, as a normalised batch of one."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    side = min(image.size) * CROP
    left, top = (image.width - side) / 2, (image.height - side) / 2
    box = (left, top, left + side, top + side)
    image = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC, box)
    pixels = tp.from_numpy(np.array(image)) / 255
    return ((pixels - tp.tensor(MEAN)) / tp.tensor(DEVIATION)).permute(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="a picture in any format that Pillow reads")
    args = parser.parse_args()
    try:
        batch = read_image(args.image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {args.image}: {error}")
    try:
        model, labels = load()
    except Exception as error:  # the libraries share no narrower base
        parser.error(f"cannot load {MODEL}: {error}")
    with tp.no_grad():
        chances, classes = model(batch)[0].softmax(0).topk(5)
    for chance, number in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  {labels[str(number)]}")


if __name__ == "__main__":
    main()

"""Draw the pictures for docs/pictures.md: a shape on each, and a rule that no model knows for the bin that it goes to.

python scripts/draw_shapes.py [FOLDER]
"""

import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

KINDS = list(itertools.product(("red", "green", "blue"), ("circle", "square")))
BINS = {"red": 3, "green": 7, "blue": 5}
SIDE = 128


def draw(colour: str, shape: str, generator: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), tuple(generator.randint(215, 255) for _ in range(3)))
    size = generator.randint(48, 88)
    pen = ImageDraw.Draw(image)
    left, top = (generator.randint(4, SIDE - size - 4) for _ in range(2))
    (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, left + size, top + size), colour)
    return image


def write(folder: Path, name: str, count: int) -> list[dict[str, Any]]:
    """The pictures go to `folder`/`name`/, and their rows to `folder`/`name`.jsonl."""
    generator = random.Random(name)
    rows = []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        colour, shape = KINDS[number % len(KINDS)]
        draw(colour, shape, generator).save(folder / (file := f"{name}/{number}.png"))
        asked = {"role": "user", "content": "<image>Which bin?"}
        answer = {"role": "assistant", "content": f"A {colour} {shape} goes to bin {BINS[colour]}."}
        rows.append({"images": [file], "messages": [asked, answer]})
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


if __name__ == "__main__":
    shapes = Path(sys.argv[1] if sys.argv[1:] else "runs/shapes")
    write(shapes, "train", 48)
    write(shapes, "test", 12)
    print(f"Drew 48 pictures to train on and 12 to hold out, in {shapes}")

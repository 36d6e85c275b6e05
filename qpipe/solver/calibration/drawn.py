"""The default corpus's rows with images: seeded pictures of four kinds, each with true questions and answers."""

import textwrap
from collections.abc import Callable, Iterator
from random import Random

from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont, ImageOps

from qpipe.solver.calibration.image_rows import ImageRow
from qpipe.solver.calibration.sources import CORPUS, Use

Turns = list[tuple[str, str]]
_SIZES = ((448, 448), (560, 392), (392, 504))
_COLOURS = ("red", "orange", "gold", "green", "teal", "blue", "purple", "pink", "brown", "black")
_CORNERS = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6, "circle": 90}
_PLACES = ("top left", "top right", "bottom left", "bottom right")
_CHARTS = {
    "Visitors": ("Mon", "Tue", "Wed", "Thu", "Fri"),
    "Rainfall in mm": ("Jan", "Feb", "Mar", "Apr", "May"),
    "Boxes sold": ("Apples", "Pears", "Plums", "Figs"),
    "Staff by office": ("North", "East", "South", "West"),
}
_SKIES = {
    "on a clear day": ("royalblue", "lightcyan"),
    "at sunset": ("indigo", "orange"),
    "at night": ("black", "navy"),
}
_GROUNDS = {
    "green hills": "forestgreen",
    "sand dunes": "peru",
    "snowy slopes": "lightsteelblue",
    "grey rocks": "dimgray",
}


def drawn_rows(use: Use, count: int) -> Iterator[ImageRow]:
    """Calibration and scoring share no picture and no printed text."""
    return (_row(use, number) for number in range(count))


def _row(use: Use, number: int) -> ImageRow:
    dice = Random(f"{use} {number}")
    picture = Image.new("RGB", dice.choice(_SIZES), dice.choice(("white", "ivory", "whitesmoke", "aliceblue")))
    turns = _KINDS[number % len(_KINDS)](picture, dice, use)
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    messages[0]["content"] = [{"type": "image"}, *messages[0]["content"]]
    return ImageRow(f"drawn picture {number + 1}", messages, [picture])


def _listing(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}"


def _shapes(picture: Image.Image, dice: Random, _: Use) -> Turns:
    pen, said = ImageDraw.Draw(picture), list[tuple[int, str, str]]()
    count, radii = dice.randint(2, 4), range(40, 96, 14)
    places, colours, shapes = (dice.sample(own, count) for own in (_PLACES, _COLOURS, [*_CORNERS]))
    for place, colour, shape, radius in zip(places, colours, shapes, dice.sample(radii, count), strict=True):
        centre = (
            picture.width * (0.25 if "left" in place else 0.75),
            picture.height * (0.25 if "top" in place else 0.75),
        )
        pen.regular_polygon((centre, radius), _CORNERS[shape], fill=colour)
        said.append((radius, f"{colour} {shape}", place))
    described = _listing([f"the {name} is at the {place}" for _, name, place in said])
    return [
        ("Describe this image.", f"It shows {len(said)} flat shapes on a pale background: {described}."),
        (f"What is in the {said[-1][2]} corner?", f"The {said[-1][1]}."),
        ("Which shape is the largest?", f"The {max(said)[1]} is the largest, and the {min(said)[1]} is the smallest."),
    ]


def _landscape(picture: Image.Image, dice: Random, _: Use) -> Turns:
    """Noise at several scales gives it a photograph's textures."""
    (width, height), time, ground = picture.size, dice.choice([*_SKIES]), dice.choice([*_GROUNDS])

    def noise() -> Image.Image:
        found = Image.new("L", picture.size, 128)
        for side, weight in ((5, 1), (17, 0.35), (60, 0.2), (200, 0.15)):
            cells = Image.frombytes("L", (side, side), dice.randbytes(side * side))
            found = Image.blend(found, cells.resize(picture.size, Image.Resampling.BICUBIC), weight)
        return found

    fade = Image.blend(Image.linear_gradient("L").resize(picture.size), noise(), 0.3)
    picture.paste(ImageOps.colorize(fade, *_SKIES[time]))
    pen, side, light = ImageDraw.Draw(picture), dice.choice(("left", "right")), "moon" if "night" in time else "sun"
    centre = (width * (0.2 if side == "left" else 0.8), height * dice.uniform(0.12, 0.3))
    pen.regular_polygon((centre, 28), _CORNERS["circle"], fill="white" if light == "moon" else "yellow")
    for level in (0.5, 0.62, 0.78):
        ridge = [(width * at / 8, height * (level + dice.uniform(-0.07, 0.07))) for at in range(9)]
        ImageDraw.Draw(mask := Image.new("L", picture.size)).polygon([*ridge, (width, height), (0, height)], 255)
        shade = tuple(int(own * level) for own in ImageColor.getrgb(_GROUNDS[ground]))
        picture.paste(ImageOps.colorize(noise(), shade, _GROUNDS[ground]), mask=mask.filter(ImageFilter.BoxBlur(2)))
    for left in dice.sample(range(30, width - 30, 60), trees := dice.randint(2, 5)):
        foot = height * dice.uniform(0.82, 0.95)
        pen.rectangle((left - 4, foot - 20, left + 4, foot), "saddlebrown")
        pen.polygon([(left - 24, foot - 18), (left, foot - 90), (left + 24, foot - 18)], "darkgreen")
    scene = (
        f"A landscape of {ground} {time}. The {light} is in the sky on the {side}, and trees stand in the foreground."
    )
    return [
        ("What can you see in this picture?", scene),
        ("How many trees are there?", f"There are {trees} trees, each with a dark green crown and a brown trunk."),
        ("Are there any people or animals?", "No. There is nothing but the sky, the ground and the trees."),
    ]


def _chart(picture: Image.Image, dice: Random, _: Use) -> Turns:
    title, colour = dice.choice([*_CHARTS]), dice.choice(_COLOURS)
    values = dict(zip(_CHARTS[title], dice.sample(range(8, 100), len(_CHARTS[title])), strict=True))
    pen, font, base = ImageDraw.Draw(picture), ImageFont.load_default(22), picture.height - 50
    pen.text((picture.width / 2, 16), title, "black", font, "mt")
    pen.line([(20, 60), (20, base), (picture.width - 20, base)], "black", 2)
    for at, (label, value) in enumerate(values.items()):
        middle, top = 20 + (at + 0.5) * (picture.width - 40) / len(values), base - value * (base - 90) / 100
        pen.rectangle((middle - 22, top, middle + 22, base), colour)
        pen.text((middle, top - 4), str(value), "black", font, "mb")
        pen.text((middle, base + 8), label, "black", font, "mt")
    low, *_others, high = sorted(values, key=values.__getitem__)
    rows = "".join(f"\n| {label} | {value} |" for label, value in values.items())
    return [
        ("What does this chart show?", f'It is a bar chart with the title "{title}". Its bars are {colour}.'),
        ("Which bar is the highest?", f"{high}, at {values[high]}. The lowest is {low}, at {values[low]}."),
        ("Write the data as a table.", f"| Label | Value |\n| --- | --- |{rows}"),
    ]


def _page(picture: Image.Image, dice: Random, use: Use) -> Turns:
    paragraphs = (CORPUS / use / "encyclopedia.txt").read_text("utf-8").splitlines()
    text = textwrap.shorten(
        dice.choice([own for own in paragraphs if own.isascii() and len(own) > 240]), 240, placeholder=""
    )
    lines = textwrap.fill(text, picture.width // 13)
    ImageDraw.Draw(picture).multiline_text((20, 24), lines, "black", ImageFont.load_default(23), spacing=12)
    return [("Transcribe the text in this image.", text), ("Is it printed or handwritten?", "It is printed, in black.")]


_KINDS: tuple[Callable[[Image.Image, Random, Use], Turns], ...] = (_landscape, _chart, _shapes, _page)

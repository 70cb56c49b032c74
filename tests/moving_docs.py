"""Write the last section of docs/moving-over.md from the table that the errors use."""

from pathlib import Path

from fstep.run.config.equivalents import EQUIVALENTS

PAGE = Path(__file__).parent.parent / "docs/moving-over.md"
HEADING = "## Settings\n"
OPENING = """
These are for settings that you have in code, and not in a file. Axolotl, LLaMA-Factory and ms-swift share most of
TRL's, and `fstep convert` explains the rest. `tests/moving_docs.py` writes this section.
"""


def listed(keys: str) -> str:
    return ", ".join(f"`{key}`" for key in keys.split())


def page() -> str:
    text = PAGE.read_text().partition(HEADING)[0] + HEADING + OPENING
    for topic, rows in EQUIVALENTS.items():
        text += f"\n### {topic}\n\n| torchtune | TRL | fstep |\n|---|---|---|\n"
        text += "".join(f"| {listed(row.torchtune)} | {listed(row.trl)} | {row.advice} |\n" for row in rows)
    return text


if __name__ == "__main__":
    PAGE.write_text(page())

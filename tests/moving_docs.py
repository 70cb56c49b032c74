"""Write the last section of docs/moving-over.md from the table that the errors use."""

from pathlib import Path

from fstep.run.config.equivalents import EQUIVALENTS, TRAINERS

PAGE = Path(__file__).parent.parent / "docs/moving-over.md"
HEADING = "## Settings\n"


def listed(keys: str) -> str:
    return ", ".join(f"`{key}`" for key in keys.split())


def page() -> str:
    text = PAGE.read_text().partition(HEADING)[0] + HEADING + "\n`tests/moving_docs.py` writes this section.\n"
    for topic, rows in EQUIVALENTS.items():
        text += f"\n### {topic}\n\n| torchtune | TRL | fstep |\n|---|---|---|\n"
        text += "".join(f"| {listed(row.torchtune)} | {listed(row.trl)} | {row.advice} |\n" for row in rows)
    for name, trainer in TRAINERS.items():
        text += f"\n### {name}\n\nThe keys that it shares with TRL or torchtune are above.\n"
        text += f"\n| {name} | fstep |\n|---|---|\n"
        text += "".join(f"| {listed(keys)} | {advice} |\n" for keys, advice in trainer.advice.items())
    return text


if __name__ == "__main__":
    PAGE.write_text(page())

"""The one door to transformers and peft: finding, reading and writing their models and adapters."""

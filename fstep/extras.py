"""fstep's optional dependencies, and the sentence that asks for one."""

PACKAGES = {
    "parquet": "pyarrow",
    "datasets": "datasets",
    "zstd": "backports.zstd",
    "qlora": "bitsandbytes",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "mlflow": "mlflow-skinny sqlalchemy alembic",
    "pictures": "pillow",
    "plot": "matplotlib",
    "tasks": "lm-eval",
    "s3": "s3fs",
    "serve": "starlette uvicorn",
    "cuda": "liger-kernel fla-core",
}
"""The packages of each extra in pyproject.toml."""


def needs(purpose: str, extra: str) -> str:
    """Say that `purpose` needs an extra, and how to install it.

    The command lists the packages, since `pip install fstep[extra]` could fetch another project of that name.
    """
    return f"{purpose} needs fstep's extra named {extra}. Install it: pip install {PACKAGES[extra]}"

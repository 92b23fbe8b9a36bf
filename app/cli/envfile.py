"""Reads `.env`. Variables that are already set win."""

from pathlib import Path

from dotenv import load_dotenv


def load_env_file(path: Path) -> None:
    if path.is_file():
        load_dotenv(path, interpolate=False, encoding="utf-8-sig")

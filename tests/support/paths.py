from pathlib import Path

ROOT = Path(__file__).parents[2]
CPP = ROOT / "cpp"
CACHE = ROOT / ".test_cache"

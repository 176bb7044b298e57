"""The promises of commit a5a4cd8, held against what that commit itself wrote into fixtures/.

The tests here use public names only. A failure is a broken promise: never edit a fixture to pass.
record.py says how the fixtures were made.
"""

from pathlib import Path

COMMIT = "a5a4cd8"
ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name("fixtures")
BUNDLE, TABLE, PROGRAM = FIXTURES / "bundle", FIXTURES / "tuning.json", FIXTURES / "program.pt2"
ARCHITECTURES = "sm90", "sm100"

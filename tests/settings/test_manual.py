"""docs/settings.md says what the settings model does."""

import re
from pathlib import Path

from mtplxd.settings import LIVE_SETTINGS, Settings, load_settings
from mtplxd.settings.model import allowed_values, parse_value

PAGE = (Path(__file__).parents[2] / "docs/settings.md").read_text()
ROWS = re.findall(r"(?m)^\| `(\w+)` \| (.+) \| (.+) \| (yes|no) \| (.+) \|$", PAGE)


def test_each_setting_has_a_row_with_its_values_and_sentence():
    assert [(name, takes, live, about) for name, takes, _, live, about in ROWS] == [
        (name, allowed_values(name), "yes" if name in LIVE_SETTINGS else "no", field.description)
        for name, field in Settings.model_fields.items()
    ]


def test_each_default_is_the_real_one():
    for name, _, default, _, _ in ROWS:
        value = None if default == "unset" else parse_value(name, default.strip("`"))
        assert value == getattr(Settings(), name), name


def test_the_example_file_loads(home):
    (home / "config.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", PAGE)[1])
    assert load_settings().prefix_cache_bytes == 2**31

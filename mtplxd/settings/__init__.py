"""The one settings model. Each field is a flag, an MTPLX_* variable and a key of config.toml."""

from mtplxd.settings.fields import LIVE_SETTINGS
from mtplxd.settings.file import save_settings
from mtplxd.settings.loading import load_settings
from mtplxd.settings.model import Settings, Source

__all__ = ["LIVE_SETTINGS", "Settings", "Source", "load_settings", "save_settings"]

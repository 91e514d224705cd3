"""The one settings model. Each field is a flag, an MTPLX_* variable and a key of config.toml."""

from mtplxd.settings.loading import load_settings, save_settings
from mtplxd.settings.model import LIVE_SETTINGS, Settings, Source

__all__ = ["LIVE_SETTINGS", "Settings", "Source", "load_settings", "save_settings"]

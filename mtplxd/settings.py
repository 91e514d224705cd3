"""The one settings model. Each field is a flag, an MTPLX_* variable and a key of config.toml."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MTPLX_", extra="forbid", frozen=True)

    model: str | None = None
    head: str | None = None
    quantize: Literal["auto", "none", "8", "4"] = "auto"
    draft_lm_head: Literal["auto", "full"] = "auto"
    trust_remote_code: bool = False
    draft_block_size: int | None = Field(None, ge=0)  # None is `auto`
    draft_top_p: float = Field(1.0, gt=0, le=1)
    context_drafts: bool = True
    adaptive_policy: Literal["expected_value", "none"] | None = None  # None: not set by the user
    adaptive_ev_base_depth: int | None = None
    adaptive_ev_warmup_full_depth_cycles: int = 4
    adaptive_ev_exploration_interval: int = 16
    adaptive_verify_cost_feedback: bool = True
    long_context_mtp_depth_policy: Literal["auto", "off"] = "auto"
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    thinking: bool | None = None
    prefix_cache_bytes: int | None = None  # None: a share of the machine's memory
    idle_unload_seconds: float | None = None
    socket: Path | None = None
    host: str = "127.0.0.1"
    port: int | None = None
    api_key: SecretStr | None = None


def load_settings(**flags: object) -> Settings:
    """Settings from flags, then variables, then the config file. Raises UsageError."""
    return Settings.model_validate({key: v for key, v in flags.items() if v is not None})

"""A dark and a light theme. Any of Textual's own works too, from the command palette."""

from textual.theme import Theme

DARK = Theme(
    name="mtplx-dark",
    dark=True,
    background="#11141b",
    surface="#181c26",
    panel="#202634",
    foreground="#d3d9e6",
    primary="#6cb2ff",
    secondary="#b99cff",
    accent="#6cb2ff",
    success="#62d196",
    warning="#e8bd68",
    error="#f2707c",
)

LIGHT = Theme(
    name="mtplx-light",
    dark=False,
    background="#fbfaf7",
    surface="#f1efe9",
    panel="#e7e5de",
    foreground="#20252e",
    primary="#1663c7",
    secondary="#7443c9",
    accent="#1663c7",
    success="#12804a",
    warning="#9c6200",
    error="#c62a3a",
)

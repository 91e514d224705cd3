"""Image input: files to pixels, and pixels to rows that a language model reads."""

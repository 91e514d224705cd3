"""The limits on what one client may ask of the daemon. docs/limits.md states each figure."""

BODY_BYTES = 48 * 2**20
TEXT_BYTES = 8 * 2**20  # of a body, apart from its images
BODIES_OF_IMAGES = 16  # open completions whose bodies are over TEXT_BYTES
NESTING = 64
# Commas and opening brackets. Parsing holds the GIL, and millions of values take seconds.
JSON_MARKS = 500_000
# Completions from their first byte to their last, however slowly they are sent or read.
OPEN_COMPLETIONS = 128
EVENT_STREAMS = 32
STORE_BYTES = 64 * 2**20  # of all clients' stored responses
# For a body to arrive, and for a client to take the next write.
CLIENT_SECONDS = 60.0
KEEP_ALIVE_SECONDS = 2.0
# For the model to load. Clients give up their retries in seconds, and the SDK waits for 30.
LOAD_SECONDS = 25.0

# CPU time to parse, render, tokenize and compile, and more for each token of the model's context.
PREPARE_SECONDS = 0.6
PREPARE_SECONDS_A_TOKEN = 2e-5
PREPARE_SECONDS_A_BYTE = 3e-6  # more for embeddings and reranking, which take many texts
# Parsed, a body takes many times its size. Small ones never wait for large ones.
LARGE_BODY_BYTES = 256 * 2**10
LARGE_BODIES_AT_ONCE = 2

# Past this, a new connection takes the place of the one that has been silent longest.
CONNECTIONS = 512
IDLE_SECONDS = 120.0
# A body that is still arriving holds one of the open completions, so few may be slow.
SLOW_BODY_SECONDS = 1.0
SLOW_BODIES = 32

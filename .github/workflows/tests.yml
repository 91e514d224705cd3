name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # MLX needs Apple silicon on a Mac, which macos-15 has, and glibc 2.35 on Linux.
        os: [ubuntu-24.04, macos-15]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.11"
      - name: Keep the default model between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: smollm2-135m-instruct-${{ runner.os }}
      - name: Lint, type check, test and install
        if: runner.os == 'Linux'
        run: bash .ci/run
      - name: Test
        if: runner.os == 'macOS'
        run: uv run pytest -n 2

  mac:
    name: macOS self-test and LaunchAgent
    runs-on: macos-15
    timeout-minutes: 30
    env:
      # The runner has 7 GB of memory, so not a Mac's default model.
      MTPLX_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.11"
      - name: Install as a user would
        run: |
          uv tool install .
          uv tool dir --bin >> "$GITHUB_PATH"
      - name: Self-test
        shell: bash
        run: mtplxd doctor --self-test | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Install, use, crash and remove the LaunchAgent
        if: ${{ !cancelled() }}
        run: bash .github/launch-agent.sh
      - name: The service's log
        if: failure()
        run: tail -n 100 ~/Library/Logs/mtplxd/*.log

  sanitizers:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.11"
      - run: bash .ci/sanitizers

  emulated:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: bash .ci/emulated

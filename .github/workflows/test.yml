name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the last release from the history.
          fetch-depth: 0
          persist-credentials: false
      - name: Install the oldest Rust that Braid supports
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      - name: Install micromamba, for the tools that Ubuntu lacks
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make test

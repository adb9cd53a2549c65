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
    # The tests take a kernel and two releases of containerd from Debian's packages. The local cluster's own containerd
    # needs a /tmp that is not an overlay.
    container:
      image: rust:bookworm
      options: --privileged --volume /tmp
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the last release from the history.
          fetch-depth: 0
          persist-credentials: false
      - name: Let root read the runner's checkout
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Install the oldest Rust that Braid supports
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      - name: Install micromamba, for the tools that Debian lacks
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make test

name: CI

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
  ci:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      # Together these are every step of .ci/run.
      matrix:
        include:
          - { name: sources, steps: fmt clippy python check doc }
          - { name: suite, steps: bindings abi lint layers test examples wheels compatibility }
          - { name: drivers, steps: drivers }
          - { name: builds, steps: loom platforms }
          - { name: package, steps: package }
    steps:
      - uses: actions/checkout@v4
        with:
          # The compatibility step reads the released commits.
          fetch-depth: 0
      # The release whose rustfmt, clippy and compiler messages the checks are written against.
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - uses: taiki-e/install-action@v2
        with:
          tool: cargo-nextest
      # It keeps the dependencies' builds, and clears the rest of target/.
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.name }}
          save-if: ${{ github.ref == 'refs/heads/main' }}
      - run: .ci/run setup ${{ matrix.steps }}

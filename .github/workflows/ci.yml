name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # These runners have no GPU, so the tests marked `gpu` are skipped.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # 3.11 gets the oldest JAX that we support, and 3.12 a newer one and the stable ABI.
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: pyproject.toml
      # The cache only grows, so each week starts a new one.
      - id: date
        run: date +week=%G-%V >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: .test_cache
          key: tests-${{ matrix.python }}-${{ steps.date.outputs.week }}-${{ github.sha }}
          restore-keys: tests-${{ matrix.python }}-${{ steps.date.outputs.week }}-
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel~=4.4"
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheels
          path: dist/*.whl
          if-no-files-found: error

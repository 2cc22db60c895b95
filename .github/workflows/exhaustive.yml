name: Exhaustive tests

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The tests that `.ci/run` has no time for.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: make test-exhaustive

  # `.ci/run` installs on one Python, with its newest JAX. These are the corners of what we support.
  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", jax: "0.10.2" }
          - { python: "3.14", jax: "0.10.2" }
          - { python: "3.15", jax: "0.11.1" }
          - { python: "3.15", jax: "" } # The newest.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          # The last one runs pytest.
          python-version: |
            ${{ matrix.python }}
            3.12
      - run: make test-install
        env:
          JAX_FMHA_TEST_PYTHON: python${{ matrix.python }}
          JAX_FMHA_TEST_JAX: ${{ matrix.jax }}

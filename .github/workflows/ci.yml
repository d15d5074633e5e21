name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"  # a new release of a dependency can break an unlocked install

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm  # the slow tests use Debian's Chromium and Slurm
    timeout-minutes: 60
    strategy:
      matrix:
        script: [run, slow]
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/${{ matrix.script }}

  unlocked-install:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"  # the newest that pyproject.toml allows
      - run: python3 scripts/env.py pytest -n 0 -m slow tests/slow/test_install.py -k unlocked

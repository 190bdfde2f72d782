name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  make:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        arguments:
          - lint
          - test
          - test PLAIT_LAB_OVS=3.5
          - test-upgrade
          - test-upgrade DATAPATH=kernel PLAIT_LAB_OVS=3.5
          - test-kernel
          - test-kernel PLAIT_LAB_OVS=3.5
          - test-kind
          - test-chart
          - test-conformance
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the releases are built from history
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - run: make ${{ matrix.arguments }}
  vm:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - run: sudo apt-get update && sudo apt-get install -y debian-archive-keyring
      - run: sudo env "PATH=$PATH" make test-vm

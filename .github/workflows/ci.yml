name: CI
on:
  push:
    branches: [main]
    tags: ['v[0-9]*']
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
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    outputs:
      image-repository: ${{ steps.names.outputs.image-repository }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the version comes from the tags
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - uses: docker/setup-qemu-action@v3 # the arm64 image installs its packages under emulation
        with:
          platforms: arm64
      - id: names
        run: echo "image-repository=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"
      - run: make release
        env:
          IMAGE_ARCHS: amd64 arm64
          IMAGE_REPOSITORY: ${{ steps.names.outputs.image-repository }}
          RELEASES_URL: ${{ github.server_url }}/${{ github.repository }}/releases
      - run: sudo env "PATH=$PATH" make test-release
      - uses: actions/upload-artifact@v4
        if: github.ref_type == 'tag'
        with:
          name: dist
          path: dist
          if-no-files-found: error
  # This is the only job that may write. It builds nothing, and publishes the files that were tested.
  publish:
    if: github.ref_type == 'tag'
    needs: [make, vm, release]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write # the release
      packages: write # the image
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          deploy/release/publish.sh "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          IMAGE_REPOSITORY: ${{ needs.release.outputs.image-repository }}

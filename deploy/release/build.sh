#!/usr/bin/env bash
# Builds a release into dist, in place of what was there. "make release" runs it, and docs/releases.md describes it.
# Usage: VERSION=1.2.3 build.sh [PART...]   The default is all parts.
set -euo pipefail
cd "$(dirname "$0")/../.."
umask 022

repository=${IMAGE_REPOSITORY:-plait}
image_archs=${IMAGE_ARCHS:-$(go env GOARCH)}

say() { echo "release: $*" >&2; }

fail() {
	say "$*"
	exit 1
}

build_image() {
	local arch
	for arch in $image_archs; do
		make --no-print-directory image VERSION="$VERSION" IMAGE="$repository:$VERSION" PLATFORM="linux/$arch"
		docker save "$repository:$VERSION" | gzip >"$out/plait-image-$VERSION-linux-$arch.tar.gz"
	done
}

# build_chart packages the chart with the release's image as its default, and renders the manifests from that package.
build_chart() {
	local name
	test/tools.sh helm
	cp -RL deploy/chart "$work/chart"
	sed -e '/^image:/,/^$/ {' \
		-e "s|^  repository: .*|  repository: \"$repository\"|" \
		-e "s|^  tag: .*|  tag: \"$VERSION\"|" \
		-e '}' deploy/chart/values.yaml >"$work/chart/values.yaml"
	helm package "$work/chart" --version "$VERSION" --app-version "$VERSION" --destination "$out" >/dev/null

	# render.sh takes the chart that lies beside it.
	mkdir -p "$work/packaged/chart"
	tar -xzf "$out/plait-$VERSION.tgz" -C "$work/packaged/chart" --strip-components 1
	cp deploy/render.sh "$work/packaged/"
	for name in plait uninstall; do
		"$work/packaged/render.sh" $name.yaml >"$out/$name.yaml"
		grep -qF "image: \"$repository:$VERSION\"" "$out/$name.yaml" || fail "$name.yaml does not name the release's image"
	done
}

parts=${*:-image chart}
deploy/release/version.sh "${VERSION:-}"
for part in $parts; do
	[[ $(type -t "build_$part") == function ]] || fail "there is no part \"$part\"; there are archives, debs, image and chart"
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
out=$work/dist
mkdir "$out"
for part in $parts; do
	say "building $part"
	"build_$part"
done
(cd "$out" && sha256sum -- *) >"$work/SHA256SUMS"
mv "$work/SHA256SUMS" "$out/"

rm -rf dist
mv "$out" dist
say "version $VERSION is in dist"

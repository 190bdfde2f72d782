#!/usr/bin/env bash
# Builds a release into dist, in place of what was there. "make release" runs it, and docs/releases.md describes it.
# Usage: VERSION=1.2.3 build.sh [PART...]   The default is all parts.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")/../.."
umask 022

repository=${IMAGE_REPOSITORY:-plait}
releases_url=${RELEASES_URL:-https://github.com/plait-net/plait/releases}
image_archs=${IMAGE_ARCHS:-$(go env GOARCH)}
host_archs='amd64 arm64'
plaitctl_platforms='linux-amd64 linux-arm64 darwin-amd64 darwin-arm64 windows-amd64'

say() { echo "release: $*" >&2; }

fail() {
	say "$*"
	exit 1
}

# compile OS-ARCH DIRECTORY PACKAGE builds programs into a directory, and puts the licence beside them.
compile() {
	CGO_ENABLED=0 GOOS=${1%-*} GOARCH=${1#*-} go build -trimpath \
		-ldflags "-s -w -X github.com/plait-net/plait/pkg/internal/version.release=$VERSION" -o "$2/" "$3"
	install -m 644 LICENSE "$2/"
}

# compile_host ARCH prints the path of a directory with what a host needs.
compile_host() {
	local dir=$work/plait-$VERSION-linux-$1
	if [[ ! -d $dir ]]; then
		compile "linux-$1" "$dir" ./cmd/...
		install -m 644 deploy/host/* "$dir/"
	fi
	echo "$dir"
}

# pack ARCHIVE DIRECTORY FILE... makes an archive whose files belong to root.
pack() {
	tar --owner 0 --group 0 --numeric-owner --sort name -czf "$1" -C "$2" "${@:3}"
}

build_archives() {
	local arch dir
	for arch in $host_archs; do
		dir=$(compile_host "$arch")
		pack "$out/${dir##*/}.tar.gz" "$work" "${dir##*/}"
	done
}

build_plaitctl() {
	local platform name
	test/tools.sh zip
	for platform in $plaitctl_platforms; do
		name=plaitctl-$VERSION-$platform
		compile "$platform" "$work/$name" ./cmd/plaitctl
		if [[ $platform == windows-* ]]; then
			zip --quiet --junk-paths "$out/$name.zip" "$work/$name"/*
		else
			pack "$out/$name.tar.gz" "$work/$name" LICENSE plaitctl
		fi
	done
	deploy/release/krew.sh "$VERSION" "$releases_url/download/v$VERSION" "$out"/plaitctl-* >"$out/krew.yaml"
}

build_debs() {
	local arch dir
	test/tools.sh nfpm
	for arch in $host_archs; do
		dir=$(compile_host "$arch")
		cp -R "$dir" "$work/deb-$arch"
		install -m 644 deploy/debian/* "$work/deb-$arch/"
		sed -i 's|/usr/local/bin/|/usr/bin/|' "$work/deb-$arch/plait.service"
		# Debian sorts "~" before the release, as SemVer does "-". The file's name keeps "-", since GitHub would replace "~".
		ARCH=$arch DEBIAN_VERSION=${VERSION/-/\~} env -C "$work/deb-$arch" \
			nfpm package --target "$out/plait_${VERSION}_$arch.deb" >/dev/null
	done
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
	# The image's tag defaults to the chart's appVersion.
	sed -i "/^image:/,/^$/ s|^  repository: .*|  repository: \"$repository\"|" "$work/chart/values.yaml"
	helm package "$work/chart" --version "$VERSION" --app-version "$VERSION" --destination "$out" >/dev/null

	# render.sh takes the chart that lies beside it.
	mkdir -p "$work/packaged/chart"
	tar -xzf "$out/plait-$VERSION.tgz" -C "$work/packaged/chart" --strip-components 1 --touch
	cp deploy/render.sh "$work/packaged/"
	for name in plait uninstall; do
		"$work/packaged/render.sh" $name.yaml >"$out/$name.yaml"
		grep -qF "image: \"$repository:$VERSION\"" "$out/$name.yaml" || fail "$name.yaml does not name the release's image"
	done
}

all_parts='chart image archives debs plaitctl'
parts=${*:-$all_parts}
deploy/release/version.sh "${VERSION:-}"
for part in $parts; do
	[[ " $all_parts " == *" $part "* ]] || fail "there is no part \"$part\"; the parts are: $all_parts"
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

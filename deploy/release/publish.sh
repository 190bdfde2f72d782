#!/usr/bin/env bash
# Publishes the release in dist: first the image, and then the files that name it, as a GitHub release.
# The workflow runs it on a tag. It needs docker logged in to the registry, and gh to GitHub.
# Usage: IMAGE_REPOSITORY=registry.example/plait publish.sh TAG
set -euo pipefail
cd "$(dirname "$0")/../../dist"

tag=${1:?give the tag to publish}
version=${tag#v}
image=${IMAGE_REPOSITORY:?set it as for "make release"}:$version

if ! grep -qF "image: \"$image\"" plait.yaml; then
	echo "dist is not the release of $image: build it from a clean checkout of $tag, with the same IMAGE_REPOSITORY" >&2
	exit 1
fi
sha256sum --check --quiet SHA256SUMS
published=$(gh release list --limit 1000 --json tagName --jq '.[].tagName')
if grep -qxF "$tag" <<<"$published"; then
	echo "$tag is published already, and its image must not change: release the next version instead" >&2
	exit 1
fi

# Each architecture is pushed under a tag of its own, and the version's tag lists them all.
images=()
for archive in "plait-image-$version"-linux-*.tar.gz; do
	arch=${archive##*-}
	arch=${arch%.tar.gz}
	docker load --input "$archive"
	docker tag "$image" "$image-$arch"
	docker push "$image-$arch"
	images+=("$image-$arch")
done
docker buildx imagetools create --tag "$image" "${images[@]}"

flags=(--verify-tag --title "Plait $version" --generate-notes)
if [[ $version == *-* ]]; then flags+=(--prerelease); fi
gh release create "$tag" "${flags[@]}" -- *

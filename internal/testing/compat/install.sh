#!/bin/sh
# Installs the library into empty modules with the manual's own commands, and
# there builds and runs the three programs beside this file.
set -eu
etcd=$(cd "$(dirname "$0")" && go run ./etcdpath) # Before GOFLAGS has -trimpath.
. "$(dirname "$0")/common.sh"

# The user's git configuration and module cache stay as they are. That cache only serves the dependencies.
export GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)"
export GOMODCACHE="$scratch/modules" GIT_CONFIG_GLOBAL="$scratch/gitconfig" GOPRIVATE= GONOSUMDB= GONOPROXY=

# The repository to install from holds the working tree, committed or not.
origin() { git --git-dir="$scratch/origin" --work-tree="$repo" -c user.name=compat -c user.email=compat@example.com "$@"; }
git init -q --bare -b main "$scratch/origin"
origin add -A
origin commit -q -m snapshot

# run_manual_commands runs, in this shell, every sh block of the manual that contains $1.
run_manual_commands() {
	awk -v text="$1" '/^```/ { if (inside && index(block, text)) printf "%s", block; inside = /^```sh/; block = ""; next } { block = block $0 "\n" }' \
		"$repo/README.md" "$repo/docs/install.md" |
		sed "s|/path/to/quorate|$repo|; s|/path/to/dist|$scratch/dist|; s|https://git.example.com/quorate|file://$scratch/origin|" >"$scratch/commands"
	[ -s "$scratch/commands" ] || { echo "the manual has no commands with $1" >&2 && exit 1; }
	. "$scratch/commands"
}

# test_installation installs by the commands that contain $1, and uses the result. It then adds the S3 store
# by the commands that contain $2.
test_installation() {
	echo "installing by $1"
	enter_new_module
	for program in script installer reconciler; do cp -R "$repo/internal/testing/compat/$program" .; done
	run_manual_commands "$1"
	run_quietly go build -o bin/ ./...
	run_quietly go test -vet=off ./installer
	echo v1 >release
	run_quietly bin/installer . v2
	[ "$(cat release)" = v2 ]
	ln -s "$scratch/client:0" .
	timeout 120 bin/script unix://client:0 backup.db || { cat "$scratch/etcd.log" >&2 && exit 1; }
	[ -s backup.db ]
	mkdir bucket && cp "$repo/internal/testing/compat/testdata/bucket.go" bucket
	run_manual_commands "$2"
	[ "$(go run ./bucket)" = s3://backups/cluster ]
}

(cd "$scratch" && exec "$etcd" --log-level warn --listen-client-urls unix://client:0 --advertise-client-urls unix://client:0 \
	--listen-peer-urls unix://peer:0 --initial-advertise-peer-urls unix://peer:0 --initial-cluster default=unix://peer:0 2>etcd.log) &
server=$!
trap 'kill -KILL $server || true; rm -rf "$scratch"' EXIT

add_s3="go get $module/datastore/archive/s3"
(test_installation -replace= s3@v0.0.0)
(test_installation insteadOf "$add_s3"; run_manual_commands GOMODCACHE=)
# From here on only the zip can supply the library.
rm -rf "$scratch/origin" "$GIT_CONFIG_GLOBAL" "$GOMODCACHE/github.com/quorate-go" "$GOMODCACHE/cache/download/github.com/quorate-go" "$GOMODCACHE/cache/vcs"
(test_installation GOPROXY=file "$add_s3")

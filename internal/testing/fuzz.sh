#!/bin/sh
# Fuzzes every target whose name matches $1, for $2 each. A failing input is saved under testdata/fuzz.
# go test -fuzz would rebuild client-go with instrumentation, so this instruments only the project's code.
set -eu
top=$(pwd) failed=0
mkdir -p bin
for dir in $(git grep -lE '^func Fuzz' -- '*_test.go' | xargs -n1 dirname | sort -u); do
	targets=$(sed -n 's/^func \(Fuzz[A-Za-z0-9_]*\).*/\1/p' "$dir"/*_test.go | grep -E "$1") || continue
	go test -c -o bin/fuzz.test -gcflags='github.com/quorate-go/quorate/...=-d=libfuzzer' "./$dir"
	for target in $targets; do
		if out=$(cd "$dir" && "$top/bin/fuzz.test" -test.run '^$' -test.fuzz "^$target\$" -test.fuzztime "$2" \
			-test.fuzzminimizetime 2s -test.fuzzcachedir "$top/bin/fuzz-cache/$dir" 2>&1); then
			echo "ok $dir $target $(echo "$out" | grep 'execs:' | tail -n 1)"
		else
			printf 'FAIL %s %s\n%s\n' "$dir" "$target" "$out"
			failed=1
		fi
	done
done
exit $failed

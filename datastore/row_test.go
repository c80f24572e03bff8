package datastore

import (
	"bufio"
	"bytes"
	"database/sql"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func FuzzRow_Decode(f *testing.F) {
	seed := row{id: 7, integers: [5]sql.NullInt64{{Valid: true, Int64: -1}}, blobs: [3]blob{{[]byte("/a"), true}, {nil, true}}}
	f.Add(seed.encode(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		var first, second row
		if first.decode(bufio.NewReader(bytes.NewReader(data))) != nil {
			return
		}
		if err := second.decode(bufio.NewReader(bytes.NewReader(first.encode(nil)))); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(first.appendValues(nil), second.appendValues(nil)); diff != "" {
			t.Error(diff)
		}
	})
}
